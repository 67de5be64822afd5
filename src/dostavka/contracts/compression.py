"""Reads compressed bodies, and never holds more of one than the size limit."""

import gzip
import io
import zlib
from collections.abc import Mapping
from typing import Any

from dostavka.errors import ContractError, MessageTooLarge

_ENCODINGS = ("gzip", "x-gzip", "deflate")
_GZIP_MAGIC = b"\x1f\x8b"


def is_compressed(properties: Mapping[str, Any], headers: Mapping[str, Any]) -> bool:
    # Spring AMQP adds the character set, as in "gzip, UTF-8". Celery says it in a header.
    encoding = str(properties.get("content_encoding")).lower()
    return encoding.startswith(_ENCODINGS) or headers.get("compression") == "application/x-gzip"


def decompressed(body: bytes, properties: Mapping[str, Any], headers: Mapping[str, Any], limit: int) -> bytes:
    """The body as its sender wrote it, before any compression that it declares."""
    if not is_compressed(properties, headers):
        return body
    try:
        plain = _inflate(body, limit + 1)
    except (OSError, EOFError, zlib.error):
        raise ContractError(
            "the body is marked as compressed, and is damaged or no gzip; have its sender correct that"
        ) from None
    if len(plain) > limit:
        raise MessageTooLarge(
            f"the message decompresses to more than the limit of {limit} bytes; "
            "raise the service's size limit, or send a reference to the data"
        )
    return plain


def _inflate(body: bytes, most: int) -> bytes:
    if body.startswith(_GZIP_MAGIC):
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
            return file.read(most)
    stream = zlib.decompressobj()  # "deflate", and also what Celery calls gzip
    plain = stream.decompress(body, most)
    if len(plain) < most and not stream.eof:
        raise EOFError
    return plain
