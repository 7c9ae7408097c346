"""Reads request bodies within the limits, whatever their Content-Type."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request

from stopline.app.api.http.decoding import DEPTH_STEPS, decode
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.uploads import Upload
from stopline.app.api.schema.validation import Body, parse, warn_unknown
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError

Result = TypeVar("Result")
BodyType = TypeVar("BodyType", bound=Body)

# Small, since a few kilobytes can ask for much: a Triton batch repeats its shared inputs for each row.
INLINE_BYTES = 2 * 2**10
# Strings, arrays and objects. Each takes many times its size in memory.
MAX_PARTS = 250_000

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


async def run_sized(size_bytes: int, work: Callable[[], Result]) -> Result:
    """Runs work that grows with a body's size, off the event loop if the body is big."""
    return work() if size_bytes <= INLINE_BYTES else await asyncio.to_thread(work)


async def read_body(request: Request, limits: Limits) -> bytes:
    """The body, decompressed. Reading ends as soon as it is known to be too large, or too slow."""
    limit = int(limits.max_body_size)
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "deflate"):
        raise HttpError(415, f"Content-Encoding {encoding[:40]!r} is not supported; use gzip or deflate")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large(limit)
    upload: Upload = request.state.upload
    chunks, size = [], 0
    try:
        async with upload.arriving():
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                if size > limit:
                    raise too_large(limit)
                upload.hold(size)
        data = b"".join(chunks)
    finally:
        chunks.clear()  # an exception may keep this frame
    if encoding in ("gzip", "deflate"):
        data = await asyncio.to_thread(_decompress, data, encoding, limit)
        upload.hold(len(data))
    return data


def parse_json(data: bytes, limits: Limits) -> dict[str, Any]:
    """A JSON object whose every value can cross to another process: valid text, finite 64-bit numbers."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if not data.strip():
        raise RequestError("the body is empty; send a JSON object")
    _check_structure(data, limits.max_nesting)
    try:
        value = decode(data)
    except UnicodeDecodeError:
        raise RequestError("the body is not valid UTF-8") from None
    except msgspec.DecodeError as error:
        hint = "; check it for a lone surrogate" if _SURROGATE.search(data) else ""
        raise RequestError(f"the body is not valid JSON: {error}{hint}") from None
    except OverflowError:
        raise RequestError("the body holds an integer that does not fit 64 bits") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    return value


def parse_embedded(text: str, field: str, limits: Limits) -> dict[str, Any]:
    """A JSON object that came as the string in `field`."""
    try:
        return parse_json(text.encode(), limits)
    except RequestError as error:
        raise RequestError(str(error).replace("the body", field, 1), field) from None


async def read_request(request: Request, kind: type[BodyType], limits: Limits) -> BodyType:
    """The body as a `kind`. Its unknown fields are named in the response's `Warning` header."""
    data = await read_body(request, limits)
    body = await run_sized(len(data), lambda: parse(kind, parse_json(data, limits)))
    warn_unknown(body.unknown_fields)
    return body


def too_large(limit: int) -> HttpError:
    return HttpError(413, f"the body is larger than the limit of {limit} bytes (max_body_size)")


def _decompress(data: bytes, encoding: str, limit: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes gzip's header and zlib's
    try:
        plain = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise RequestError(f"the body is not valid {encoding} data: {error}") from None
    if len(plain) > limit:
        raise too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise RequestError(f"the body is not one complete {encoding} stream")
    return plain


def _check_structure(data: bytes, max_nesting: int) -> None:
    """Measures the quotes and the brackets outside them, before the decoder builds anything."""
    if len(data) <= MAX_PARTS and data.count(b"[") + data.count(b"{") <= max_nesting:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), dtype=np.uint8)
    is_quote = marks == ord('"')
    steps = DEPTH_STEPS[marks[~np.logical_xor.accumulate(is_quote)]]
    if np.count_nonzero(is_quote) // 2 + np.count_nonzero(steps > 0) > MAX_PARTS:
        raise RequestError(f"the body holds more than {MAX_PARTS} strings, arrays and objects")
    if steps.cumsum(dtype=np.int32).max(initial=0) > max_nesting:
        raise RequestError(f"the body is nested deeper than the limit of {max_nesting} (max_nesting)")
