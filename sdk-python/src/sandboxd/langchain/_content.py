"""What a tool gives its model. `sandboxd mcp` has the same bounds."""

from base64 import b64encode

from .._capture import Capture

MAX_TEXT_BYTES = 16_000
#: In base64 this is the 5 MB that models' APIs take.
MAX_IMAGE_BYTES = 3_750_000
MAX_IMAGES = 4
_MAX_SIDE = 8000
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}

#: One of LangChain's standard content blocks.
Block = dict[str, str]


def clip(words: str) -> str:
    capture = Capture(MAX_TEXT_BYTES)
    capture.add(words.encode(errors="replace"))
    return capture.text()


def text(words: str) -> Block:
    return {"type": "text", "text": words}


def image_type(data: bytes) -> str | None:
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)


def _is_sound(kind: str, data: bytes) -> bool:
    """This finds a file that is half written, and a huge plot."""
    if kind == "png":
        side = max(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]))
        return side <= _MAX_SIDE and b"IEND" in data[-8:]
    if kind == "webp":
        return int.from_bytes(data[4:8], "little") + 8 <= len(data)
    return data.endswith(b";") if kind == "gif" else b"\xff\xd9" in data[-4096:]


def image(data: bytes) -> Block:
    """A model's API would refuse the whole conversation for one bad image."""
    if len(data) > MAX_IMAGE_BYTES or not (kind := image_type(data)) or not _is_sound(kind, data):
        limits = f"{MAX_IMAGE_BYTES} bytes or {_MAX_SIDE} pixels"
        return text(f"[An image was left out: it is damaged, or over {limits}.]")
    return {"type": "image", "base64": b64encode(data).decode(), "mime_type": f"image/{kind}"}
