"""Spellings that several makers share and that a template cannot show, each recognized by its markers."""

import itertools
import re
from collections.abc import Collection

from msgspec.structs import replace

from stopline.deployments.messages.dialect import JSON_TYPES, MARKER, CallSyntax, Envelope, Markers, Pairs

_PYTHON_TAG = "<|python_tag|>"
_XML_TAG = "<tool_call>\n"
_ENVELOPE = Envelope('{"name": "{name}", "arguments": ')
_UNPAIRED = (Markers("<|channel>thought", "<channel|>"), Markers("<|inner_prefix|>", "<|inner_suffix|>"))
_HARMONY_ANALYSIS = "<|channel|>analysis<|message|>"

HERMES = CallSyntax(
    openings=("<tool_call>\n",),
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    envelope=_ENVELOPE,
    num_newlines=1,
)
_BARE_JSON = CallSyntax(bare_openings=("",), separator="; ", envelope=_ENVELOPE)
_PYTHON = CallSyntax(
    bare_openings=("[{name}(",),
    separator="), {name}(",
    closing=")]",
    pairs=Pairs(
        after_keys=("=",) * len(JSON_TYPES), separator=", ", quote='"', constants=("True", "False", "None")
    ),
    is_tolerated=True,
)
LLAMA3 = replace(
    _BARE_JSON, envelope=Envelope('{"name": "{name}", "parameters": ', arguments_key="parameters")
)
# For a model whose template has no tools. It is asked for the first, and may have been trained on any.
OURS = (
    CallSyntax(
        openings=("<tool_call>[",),
        separator=", ",
        closing="]</tool_call>",
        envelope=_ENVELOPE,
        num_newlines=1,
    ),
    HERMES,
    replace(_BARE_JSON, is_tolerated=True),
    replace(_BARE_JSON, bare_openings=("[",), separator=", ", closing="]", is_tolerated=True),
    _PYTHON,
)


def find_taught_syntax(prompt: str) -> CallSyntax | None:
    """The syntax that a prompt with tools asks for in words."""
    if re.search(r"<tool_call>\s*\{", prompt):
        return HERMES
    return LLAMA3 if re.search(r'\{"name": [^{}]+, "parameters": [^{]', prompt) else None


def guess_markers(template: str, added_tokens: Collection[str]) -> Markers:
    """For a template that never writes reasoning: a pair of thinking tags in its source or the vocabulary."""
    default = Markers()
    for known in (MARKER.findall(template), added_tokens):
        if default.reasoning_close in known:
            break
        if markers := next((each for each in _UNPAIRED if each.reasoning_close in known), None):
            return markers
        for closer in known:
            opener = closer.replace("/", "", 1)
            if (
                re.search(r"(think|thinking|thought)\W*$", closer, re.IGNORECASE)
                and opener != closer
                and opener in known
            ):
                return Markers(opener, closer)
    return default


def add_marker_variants(markers: Markers) -> Markers:
    """A Harmony model may name a content type in a header, and talk to the user on the commentary channel."""
    if markers.reasoning_open != _HARMONY_ANALYSIS:
        return markers
    types = ("", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|>JSON")
    opens = (
        f"<|channel|>{channel}{each}<|message|>" for channel in ("final", "commentary") for each in types
    )
    return replace(markers, answer_opens=tuple(dict.fromkeys((*markers.answer_opens, *opens))))


def add_call_variants(
    syntax: CallSyntax, markers: Markers, added_tokens: Collection[str]
) -> tuple[CallSyntax, ...]:
    """The syntax, and what its models write besides."""
    if markers.reasoning_open == _HARMONY_ANALYSIS:  # the recipient may come on either side of the channel
        headers = ("<|channel|>{channel} to=functions.{{name}}", "to=functions.{{name}}<|channel|>{channel}")
        variants = itertools.product(
            ("commentary", "analysis"), (" <|constrain|>json", " json", " code", ""), headers
        )
        openings = [
            f"{header.format(channel=channel)}{kind}<|message|>" for channel, kind, header in variants
        ]
        usual = replace(syntax, openings=(*syntax.openings, openings[0]))
        return usual, replace(syntax, openings=tuple(openings[1:]), is_tolerated=True)
    if syntax.envelope and syntax.bare_openings == ("",):  # Llama, whose small models write Python instead
        tags = (_PYTHON_TAG,) if _PYTHON_TAG in added_tokens else ()
        bare = replace(syntax, openings=(*syntax.openings, *tags), separator=syntax.separator or "; ")
        return bare, replace(_PYTHON, openings=tuple(tag + _PYTHON.bare_openings[0] for tag in tags))
    if syntax.openings and syntax.openings[0].startswith(_XML_TAG + "<function={name}>"):
        # Qwen3-Coder often leaves out the outer tag.
        return (replace(syntax, openings=(*syntax.openings, syntax.openings[0].removeprefix(_XML_TAG))),)
    return (syntax,)
