# SPDX-License-Identifier: MIT
"""The blocks of a capture, as they come through a pipe."""

from collections.abc import Iterator
from typing import IO, NamedTuple

from timecapsule.analysis.formats.capture import ALIGNMENT, BLOCK_HEAD


class Block(NamedTuple):
    kind: int
    tsc: int
    length: int
    data: bytes
    """With its head and padding."""

    @property
    def payload(self) -> str:
        return self.data[BLOCK_HEAD.size :][: self.length].decode(errors="replace")


def blocks_of(stream: IO[bytes]) -> Iterator[Block]:
    """From where the stream stands, which is past the file's opening. One that is cut short ends them."""
    while len(head := stream.read(BLOCK_HEAD.size)) == BLOCK_HEAD.size:
        _, kind, _, length, _, tsc, _ = BLOCK_HEAD.unpack(head)
        if len(rest := stream.read(length + -length % ALIGNMENT)) >= length:
            yield Block(kind, tsc, length, head + rest)
