"""Cuts a sandbox's streams into messages. Nothing here does I/O."""

import json
from collections.abc import Iterator
from typing import Any

from ._errors import GuestError, error_of, untrusted
from ._http import MAX_MESSAGE_BYTES

#: A cell's result holds its pictures and its data.
_MAX_LINE_BYTES = 32 << 20
_HEADER_BYTES = 5
_END_OF_STREAM = 2


def frame(message: object) -> bytes:
    body = json.dumps(message).encode()
    return b"\0" + len(body).to_bytes(4) + body


class Frames:
    """Connect's framing: a flag, a big-endian length, and JSON."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Any]:
        """Raises the error that the last frame holds."""
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= _HEADER_BYTES:
            size = _bounded(int.from_bytes(buffer[1:_HEADER_BYTES]), MAX_MESSAGE_BYTES)
            flag, end = buffer[0], _HEADER_BYTES + size
            if len(buffer) < end:
                return
            with untrusted():
                message = json.loads(buffer[_HEADER_BYTES:end])
                if flag == _END_OF_STREAM and (error := message.get("error")):
                    raise error_of(error["code"], str(error["message"]))
            del buffer[:end]
            if flag != _END_OF_STREAM:
                yield message


class Lines:
    """One JSON value to a line."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Any]:
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            with untrusted():
                message = json.loads(self._buffer + ending)
            self._buffer.clear()
            yield message
        self._buffer += rest
        _bounded(len(self._buffer), _MAX_LINE_BYTES)


def _bounded(size: int, limit: int) -> int:
    if size > limit:
        raise GuestError(f"the sandbox sent a message of over {limit >> 20} MiB")
    return size
