"""What `stopline doctor --model` says of the dialect that the model's chat template has taught."""

from collections.abc import Iterator

from stopline.deployments.messages.dialect import Dialect, Feature
from stopline.deployments.model.dialect.writing import write_calls

_SOURCES = {
    "template": "as the chat template writes them",
    "response_template": "as the tokenizer's response_template spells them",
    "prompt": "as the chat template asks for them",
    "ours": "the chat template has none, so they are asked for in the system turn and constrained",
}
_FITTING: dict[Feature, str] = {
    "system": "system text joins the first user turn",
    "later_system": "system turns are merged, and later ones become the user's",
    "neighbours": "neighbouring turns of one role are merged",
    "calls": "past calls are written into their turn's text",
}
_CALL_FITTING: dict[Feature, str] = {
    "tools": "tools are described in the system turn",
    "parallel_calls": "parallel calls are split into turns",
    "object_arguments": "arguments are given as JSON text",
    "any_id": "call ids are mapped to 9 characters",
}


def describe_dialect(dialect: Dialect) -> Iterator[tuple[str, str]]:
    """A heading and a line at a time. Markers are quoted, since white space matters in them."""
    markers = dialect.markers
    yield "Reasoning", f"{markers.reasoning_open!r} ... {markers.reasoning_close!r}"
    if markers.answer_opens:
        yield "Content", f"after {markers.answer_opens[0]!r}"
    yield "Turn ends", ", ".join(dialect.ending_tokens) or "only at the model's own EOS"
    if dialect.syntaxes:
        yield "Tool calls", _SOURCES[dialect.syntax_source]
        yield "", repr(write_calls(dialect.syntaxes[0], [("weather", {"city": "Oslo", "days": 2})]))
    fitting = _FITTING | (_CALL_FITTING if "calls" in dialect.takes else {})
    lines = [text for feature, text in fitting.items() if feature not in dialect.takes]
    if dialect.id_format:
        lines.append(f"call ids are mapped to {dialect.id_format}")
    for i, line in enumerate(lines or ["taken as it is"]):
        yield "" if i else "Conversation", line
