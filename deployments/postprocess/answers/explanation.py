"""Says in one sentence why an answer ended."""

import json

from stopline.deployments.postprocess.text.chain import Cause, Ending

_SENTENCES: dict[Cause, str] = {
    "eos": "The model ended its answer: token {count} is its end-of-sequence token {cut}.",
    "token_id": "Token {count}, {cut}, has the stop id {reason}.",
    "token_sequence": "Token {count} completed a sequence of stop ids.",
    "string": "Token {count} completed the stop string {reason}.",
    "pattern": "Token {count} completed {matched}, which matches the stop pattern {pattern}.",
    "criterion": "The stop criterion {reason} ended the answer at token {count}.",
    "format": "Token {count} completed the output format.",
    "max_tokens": "The answer was cut short at its token limit, {count}, set by max_tokens or the room left.",
    "timeout": "Time ran out for the stop criterion {reason}, with the token count at {count}.",
    "abort": "The operator ended the answer, with the token count at {count}.",
}


def summarize(ending: Ending, num_tokens: int) -> str:
    def quote(value: str | int | None) -> str:
        return json.dumps(value, ensure_ascii=False)

    return _SENTENCES[ending.cause].format(
        count=num_tokens,
        reason=quote(ending.stop_reason),
        pattern=ending.stop_reason,
        matched=quote(ending.matched_text),
        cut=quote(ending.cut_text),
    )
