"""What a tool gives its model. `sandboxd mcp` has the same bounds."""

from base64 import b64encode

from .._capture import Capture

MAX_TEXT_BYTES = 16_000
#: In base64 this is the 5 MB that models' APIs take.
MAX_IMAGE_BYTES = 3_750_000
MAX_IMAGES = 4
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}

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


def image(data: bytes) -> Block:
    """A model's API would refuse the whole conversation for one bad image."""
    if len(data) > MAX_IMAGE_BYTES or not (kind := image_type(data)):
        return text(f"[An image was left out: it is damaged, or over {MAX_IMAGE_BYTES} bytes.]")
    return {"type": "image", "base64": b64encode(data).decode(), "mime_type": f"image/{kind}"}
