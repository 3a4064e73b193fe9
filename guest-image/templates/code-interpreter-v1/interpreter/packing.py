"""Serializes the messages between the server and its kernels."""

import re
from typing import Any

from jupyter_client.session import json_packer, json_unpacker

LONE_SURROGATE = re.compile("[\ud800-\udfff]")
#: For a `Session`'s configuration.
PACKERS = {"packer": f"{__name__}.pack", "unpacker": f"{__name__}.unpack"}


def encodable(value: Any) -> Any:
    """A Python string can hold what UTF-8 can't, and Jupyter would drop its whole message."""
    match value:
        case str():
            return value if value.isascii() else LONE_SURROGATE.sub("\ufffd", value)
        case dict():
            return {encodable(key): encodable(item) for key, item in value.items()}
        case list() | tuple():
            return [encodable(item) for item in value]
    return value


def pack(message: Any) -> bytes:
    return bytes(json_packer(encodable(message)))


unpack = json_unpacker
