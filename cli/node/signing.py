# SPDX-License-Identifier: MIT
"""Signing modules as the kernel's sign-file does, but here, so that the key never reaches a node."""

import shutil
import ssl
import struct
import subprocess
import tempfile
from pathlib import Path

from timecapsule.errors import UserError

MARKER = b"~Module signature appended~\n"
# struct module_signature: all zero but for the type of the signature and its length.
TRAILER = struct.Struct(">2xB5xI")
PKCS7 = 2


def without_signature(module: bytes) -> bytes:
    if not module.endswith(MARKER):
        return module
    end = len(module) - len(MARKER) - TRAILER.size
    return module[: end - TRAILER.unpack_from(module, end)[1]]


def sign(module: bytes, key: Path, certificate: Path) -> bytes:
    """The certificate may be PEM, or DER as mokutil enrols it."""
    if not shutil.which("openssl"):
        raise UserError("signing needs openssl on this machine; install it")
    module, public = without_signature(module), certificate.read_bytes()
    with tempfile.NamedTemporaryFile() as pem:
        pem.write(public if b"-----BEGIN" in public else ssl.DER_cert_to_PEM_cert(public).encode())
        pem.flush()
        command = "openssl cms -sign -binary -noattr -nocerts -nosmimecap -md sha256 -outform DER"
        done = subprocess.run(
            [*command.split(), "-signer", pem.name, "-inkey", str(key)], input=module, capture_output=True
        )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").partition("\n")[0]
        raise UserError(f"{key}: cannot sign ({cause}); give the PEM private key of {certificate}")
    return module + done.stdout + TRAILER.pack(PKCS7, len(done.stdout)) + MARKER
