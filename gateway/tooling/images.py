"""Finds images in a tool's result, as content blocks of a provider, a framework or MCP."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from gateway.base.jsonvalue import dump_text
from gateway.base.text import word_set

# One unsupported image makes a provider refuse the request, and the rest of the conversation.
_MEDIA_TYPES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "image/webp",
}
_MAX_LENGTH = 5 * 1024 * 1024  # characters of base64
_MAX_IMAGES = 20
_BASE64 = re.compile(r"[A-Za-z0-9+/]*+={0,2}")
_KINDS = ("image", "image_url", "input_image")
_BLOCK_KEYS = word_set(
    "type source image_url url data base64 mimeType mime_type id source_type detail file_id "
    "cache_control annotations _meta extras"
)
_MCP_RESULT = {"content", "isError", "structuredContent", "resultType", "_meta"}


class Image(NamedTuple):
    """Base64 `data` of a `media_type` or, with no type, the address of an image."""

    media_type: str | None
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}" if self.media_type else self.data


class Illustrated(NamedTuple):
    text: str  # with a mark where each image was
    images: list[Image]


def illustrated(value: Any) -> Illustrated | None:
    """Split a block, a list of blocks or an MCP result into text and images. None if no image."""
    if type(value) is dict:
        enveloped = type(value.get("content")) is list and value.keys() <= _MCP_RESULT
        value = value["content"] if enveloped else [value]
    if type(value) is not list or not any(map(_source, value)):
        return None
    lines: list[str] = []
    images: list[Image] = []
    for block in value:
        if source := _source(block):
            image = _image(source) if len(images) < _MAX_IMAGES else f"only {_MAX_IMAGES} are shown"
            if isinstance(image, Image):
                images.append(image)
                lines.append(f"[Image {len(images)}]")
            else:
                lines.append(f"[An image was left out: {image}.]")
        else:
            is_text = type(block) is dict and block.get("type") in ("text", "input_text")
            text = block.get("text") if is_text else block
            lines.append(text if type(text) is str else dump_text(block))
    return Illustrated("\n".join(lines), images)


def _source(block: Any) -> str | None:
    """Return an image block's data or URL, or None for any other value."""
    if type(block) is not dict or block.get("type") not in _KINDS:
        return None
    inner = block.get("source") or block.get("image_url")
    if type(inner) is dict:
        inner = inner.get("data") or inner.get("url")
    # A record that merely has the type "image" and a `url` is data, and stays whole.
    source = inner or block.get("base64")
    if not source and ("mimeType" in block or "mime_type" in block):
        source = block.get("data") or block.get("url")
    elif not source and len(block) == 2:
        source = block.get("url")
    return source if type(source) is str and block.keys() <= _BLOCK_KEYS else None


def _image(source: str) -> Image | str:
    """Return the image, or the reason that it can't be sent."""
    if source.startswith(("https://", "http://")):
        return Image(None, source)
    data = "".join((source.partition(",")[2] if source.startswith("data:") else source).split())
    # The type comes from the first bytes, because a provider also refuses a wrong label.
    media_type = next((t for start, t in _MEDIA_TYPES.items() if data.startswith(start)), None)
    if media_type is None or len(data) % 4 or not _BASE64.fullmatch(data):
        return "it is not a PNG, JPEG, GIF or WebP in base64"
    return Image(media_type, data) if len(data) <= _MAX_LENGTH else "it is larger than 5 MiB"
