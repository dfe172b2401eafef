# SPDX-License-Identifier: MIT
"""Captures whose JSON has been edited, under right checksums."""

import json

from timecapsule.analysis.formats import capture


def blocks(data):
    """Each block's type, CPU, TSC and payload."""
    at = capture.ALIGNMENT
    while at < len(data):
        _, kind, cpu, length, _, tsc, _ = capture.BLOCK_HEAD.unpack_from(data, at)
        at += capture.BLOCK_HEAD.size
        yield kind, cpu, tsc, data[at : at + length]
        at += length + -length % capture.ALIGNMENT


def edit(path, kind, change):
    """`change` takes each document of that type. It alters it, or returns other text for it."""
    data = path.read_bytes()
    parts = [data[: capture.ALIGNMENT]]
    for found, cpu, tsc, payload in blocks(data):
        if found == kind:
            text = change(document := json.loads(payload))
            payload = (text if isinstance(text, str) else json.dumps(document)).encode()
        head = capture.BLOCK_HEAD.pack(capture.BLOCK_MAGIC, found, cpu, len(payload), 0, tsc, 0)[:24]
        checksum = capture.checksum(head, payload).to_bytes(8, "little")
        parts += [head, checksum, payload, bytes(-len(payload) % capture.ALIGNMENT)]
    path.write_bytes(b"".join(parts))
