"""One line of a batch file: a request, or the reason why it is none."""

import hashlib
import zlib
from collections.abc import Collection
from typing import Annotated, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta, Raw, Struct

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
ENDPOINTS: tuple[str, ...] = get_args(Endpoint)
MAX_ID_LENGTH = 512

# What decides a prompt's tokens and who may reuse them, roughly in the order of a chat template.
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "input", "prompt")
_FIRST_MARK, _MARK_GROWTH = 64, 1.25  # bytes; a cached block is about as long as the first
_NOT_IN_BATCHES = ("stream", "background", "conversation")  # a line that runs again would add its turn twice
_FLEX = Raw(b'"flex"')

_Name = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]


class _Named(Struct):
    custom_id: _Name


class _Envelope(_Named, forbid_unknown_fields=True):
    url: str
    body: dict[str, Raw]
    method: str = "POST"


_decode_named = msgspec.json.Decoder(_Named).decode
_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class Fault(NamedTuple):
    code: str
    message: str


class Line(NamedTuple):
    ordinal: int  # among the lines that are not blank, from 0
    number: int  # as an editor counts
    digest: str  # of its text
    custom_id: str | None = None
    url: str = ""
    fields: dict[str, Raw] | None = None
    fault: Fault | None = None

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({**(self.fields or {}), "service_tier": _FLEX})

    @property
    def model(self) -> str | None:
        try:
            return msgspec.json.decode((self.fields or {}).get("model", b"null"), type=_Name)
        except ValueError:
            return None

    @property
    def sort_key(self) -> bytes:
        """Checksums of ever longer starts of the prompt: in their order, shared prefixes are neighbours."""
        fields = self.fields or {}
        text = memoryview(b"".join(fields.get(name, b"") for name in _PREFIX_FIELDS))
        checksum = zlib.crc32(fields.get("model", b""))
        key, start, end = bytearray(checksum.to_bytes(4, "big")), 0, _FIRST_MARK
        while end <= len(text):
            checksum = zlib.crc32(text[start:end], checksum)
            key += checksum.to_bytes(4, "big")
            start, end = end, int(end * _MARK_GROWTH)
        return bytes(key)


def parse_line(text: bytes, ordinal: int, number: int, endpoints: Collection[str]) -> Line:
    line = Line(ordinal, number, hashlib.blake2b(text, digest_size=12).hexdigest())
    try:
        envelope = _decode_envelope(text)
    except msgspec.ValidationError as error:
        message = f"{str(error)[:200]}; a line is an object with custom_id, method, url and body"
        return line._replace(custom_id=_find_id(text), fault=Fault("invalid_request", message))
    except UnicodeDecodeError:
        return line._replace(fault=Fault("invalid_json_line", "it is not UTF-8"))
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"{error}; write each request as one JSON object on a line of its own"
        return line._replace(fault=Fault("invalid_json_line", message))
    fault = _check(envelope, endpoints)
    return line._replace(custom_id=envelope.custom_id, url=envelope.url, fields=envelope.body, fault=fault)


def _find_id(text: bytes) -> str | None:
    try:
        return _decode_named(text).custom_id
    except (ValueError, RecursionError):
        return None


def _check(envelope: _Envelope, endpoints: Collection[str]) -> Fault | None:
    if envelope.method.upper() != "POST":
        return Fault("invalid_method", f"method is {envelope.method[:20]!r}, but must be 'POST'")
    if envelope.url not in endpoints:
        return Fault("invalid_url", f"url is {envelope.url[:100]!r}, but must be {' or '.join(endpoints)}")
    for name in _NOT_IN_BATCHES:
        if bytes(envelope.body.get(name, b"null")) not in (b"null", b"false"):
            return Fault("invalid_request", f"{name} is not supported in a batch; leave it out")
    return None
