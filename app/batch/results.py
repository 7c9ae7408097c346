"""The lines of a batch's output file and of its error file."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from stopline.app.batch.lines import Fault, Line

ID_PREFIX = "batch_req_"  # the input line's digest follows


class HttpReply(NamedTuple):
    status: int
    headers: dict[str, str]  # by lower-case names
    body: bytes


class TokenCounts(NamedTuple):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class LineResult(NamedTuple):
    ordinal: int
    text: bytes  # with its line end
    is_error: bool
    tokens: TokenCounts = TokenCounts()


class _Summary(Struct):
    usage: dict[str, Any] | None = None
    error: dict[str, Any] | str | None = None


_decode_summary = msgspec.json.Decoder(_Summary).decode


def refuse_line(line: Line, fault: Fault) -> LineResult:
    """For one that got no reply."""
    return LineResult(line.ordinal, _write(line, None, fault), is_error=True)


def answer_line(line: Line, reply: HttpReply) -> LineResult:
    try:
        summary = _decode_summary(reply.body)
    except ValueError:  # such as a proxy's page
        text = " ".join(reply.body[:200].decode(errors="replace").split())
        return refuse_line(line, Fault("invalid_reply", f"the server answered {reply.status}: {text}"))
    response = {
        "status_code": reply.status,
        "request_id": reply.headers.get("x-request-id", ""),
        "body": Raw(msgspec.json.format(reply.body, indent=-1) if b"\n" in reply.body else reply.body),
    }
    if warning := reply.headers.get("warning"):
        response["warning"] = warning
    if reply.status == 200:
        return LineResult(line.ordinal, _write(line, response, None), False, _count(summary.usage or {}))
    error = summary.error if isinstance(summary.error, dict) else {"message": summary.error}
    code = error.get("code") or error.get("type") or "request_failed"
    fault = Fault(str(code), error.get("message") or f"the server answered {reply.status}")
    return LineResult(line.ordinal, _write(line, response, fault), is_error=True)


def _write(line: Line, response: dict[str, Any] | None, fault: Fault | None) -> bytes:
    error = fault and {"code": fault.code, "message": fault.message, "line": line.number}
    result = {"id": ID_PREFIX + line.digest, "custom_id": line.custom_id, "response": response}
    return msgspec.json.encode(result | {"error": error}) + b"\n"


def _count(usage: dict[str, Any]) -> TokenCounts:
    """Responses has its own names for these."""
    given, made = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    return TokenCounts(
        usage.get(f"{given}_tokens") or 0,
        (usage.get(f"{given}_tokens_details") or {}).get("cached_tokens") or 0,
        usage.get(f"{made}_tokens") or 0,
        (usage.get(f"{made}_tokens_details") or {}).get("reasoning_tokens") or 0,
    )
