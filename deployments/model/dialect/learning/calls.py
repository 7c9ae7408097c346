"""Derives a call syntax from the calls that a template writes."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from stopline.deployments.messages.dialect import MARKER, CallSyntax, Envelope, Pairs
from stopline.deployments.model.dialect.learning.layout import TurnLayout, leading_token
from stopline.deployments.model.dialect.learning.probe import (
    ARGUMENTS,
    IDS,
    KEY,
    NAMES,
    REPLY,
    TOOLS,
    VALUE,
    Prober,
    common_prefix,
    common_suffix,
)

_OTHER_KEY, _NUMBER = "other_key", 73519  # sorts before `KEY`
_SAMPLES = {  # of each type but strings, and how to find it at the end of a text
    "number": (_NUMBER, str(_NUMBER)),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([_NUMBER], rf"\[\s*{_NUMBER}\s*\]"),
    "object": ({_OTHER_KEY: _NUMBER}, rf"\{{\W*{_OTHER_KEY}\W*{_NUMBER}\s*\}}"),
}
_MAX_PATTERN_LENGTH = 160  # beyond it, a template is writing something other than a call


class Unreadable(Exception):
    """Says why the model's calls cannot be read."""


def learn_call_ending(prober: Prober, endings: Collection[str], special_tokens: Collection[str]) -> set[str]:
    """The token that ends a turn of calls, if it is not one of the `endings` of a reply."""
    after = prober.after_question(prober.calling(), tools=TOOLS).partition(VALUE)[2]
    if not after or any(each in after for each in endings):
        return set()
    after_reply = prober.after_question(prober.reply()).partition(REPLY)[2]
    if closers := sorted((each for each in special_tokens if each in after_reply), key=after_reply.index):
        last = max(filter(after.rstrip().endswith, special_tokens), key=len, default="")
        token = next((each for each in closers if each in after), last)
    else:  # the next turn's first token does
        with_result = prober.after_question(prober.calling(), prober.result(), tools=TOOLS)
        token = leading_token(with_result.partition(VALUE)[2].removeprefix(after).lstrip(), special_tokens)
    two_calls = prober.after_question(prober.calling(ARGUMENTS, ARGUMENTS), tools=TOOLS)
    return {token} if token and token not in two_calls.rpartition(VALUE)[0] else set()


class CallRenderer:
    """Gives the text that the model would write for calls, by the template."""

    def __init__(self, prober: Prober, layout: TurnLayout, endings: Collection[str]) -> None:
        self._prober = prober
        self.layout = layout
        self._endings = endings
        self._reply_ending = prober.after_question(prober.reply()).partition(REPLY)[2].strip()

    def text(self, *all_arguments: Any, content: str = "") -> str:
        turn = self._prober.after_question(self._prober.calling(*all_arguments, content=content), tools=TOOLS)
        text = turn.partition(content)[2] if content else self.layout.own_text(turn)
        if ends := [text.index(each) for each in self._endings if each in text]:
            return text[: min(ends)]
        return text.rstrip().removesuffix(self._reply_ending)

    def pattern(self, *all_arguments: Any, content: str = "") -> str:
        text = re.sub("|".join(NAMES), "{name}", self.text(*all_arguments, content=content))
        return re.sub(r"(?<![\w.])\d(?!\w)", "{index}", re.sub("|".join(IDS), "{id}", text))


def derive_syntax(renderer: CallRenderer) -> CallSyntax:
    one = renderer.pattern(ARGUMENTS)
    if VALUE not in one or "{name}" not in one:
        raise Unreadable("its chat template ends the turn before it has written a call's name and arguments")
    envelope = pairs = None
    objects = list(_json_objects(one))
    if body := next((text for text, value in objects if value == ARGUMENTS), ""):
        for text, value in objects:
            if "{name}" in value.values() and ARGUMENTS in value.values():
                envelope, body = _derive_envelope(text, value, body), text
    else:
        pairs = _derive_pairs(renderer, one)
        quoted = pairs.quote + VALUE + pairs.quote
        body = pairs.before_key + KEY + pairs.after_key("string") + quoted + pairs.after_value

    opening, _, closing = one.partition(body)
    opening = opening.lstrip()
    if max(len(opening), len(closing)) > _MAX_PATTERN_LENGTH:
        raise Unreadable("its chat template writes prose around a call")
    if not (envelope or "{name}" in opening) or (pairs and not closing.strip()):
        raise Unreadable("nothing in its chat template shows where a call begins and ends")
    closers = renderer.layout.markers.answer_closes
    parts = renderer.pattern(ARGUMENTS, ARGUMENTS).split(body)
    has_separator = len(parts) == 3 and not any(each in parts[1] for each in closers)

    is_marked = "<" in opening or MARKER.search(opening) is not None
    openings, num_newlines = [opening] if is_marked else [], 0
    after_content, found, _ = renderer.pattern(ARGUMENTS, content=REPLY).partition(body)
    if found:
        num_newlines = len(after_content) - len(after_content.lstrip("\n"))
        for closer in closers:
            after_content = after_content.removeprefix(closer)
        if after_content.strip() and not after_content.lstrip().startswith(("{name}", "[")):
            openings.append(after_content.lstrip())
    # Models leave out an id that follows the name.
    openings += [re.sub(rf"(?<=\{{name\}})(?:{MARKER.pattern})\{{id\}}", "", each) for each in openings]
    return CallSyntax(
        openings=tuple(dict.fromkeys(openings)),
        bare_openings=() if opening in openings else (opening,),
        separator=parts[1] if has_separator else None,
        closing=closing,
        envelope=envelope,
        pairs=pairs,
        num_newlines=num_newlines if openings else 0,
    )


def _json_objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        yield text[brace.start() : end], value


def _derive_envelope(text: str, members: dict[str, Any], arguments: str) -> Envelope:
    head, _, tail = text.partition(arguments)
    name_key = next(key for key, value in members.items() if value == "{name}")
    arguments_key = next(key for key, value in members.items() if value == ARGUMENTS)
    others = tuple(key for key in members if key not in (name_key, arguments_key))
    return Envelope(head, tail, name_key, arguments_key, others)


def _derive_pairs(renderer: CallRenderer, one: str) -> Pairs:
    """What stands between two arguments is the end of one, a separator, and the start of the other."""
    before, _, rest = one.partition(KEY)
    after_string_key, _, after = rest.partition(VALUE)
    two = renderer.pattern({KEY: VALUE, _OTHER_KEY: VALUE})
    between = re.split(f"{KEY}|{_OTHER_KEY}", two.partition(VALUE)[2])[0]
    before_key = common_suffix(before, between)
    if before_key and unicodedata.category(before_key[0]) in ("Pe", "Pf"):
        before_key = before_key[1:]  # a bracket that closes what came before
    after_string = common_prefix(between.removesuffix(before_key), after)
    closing = after.removeprefix(after_string)

    def written(value: Any) -> str:
        return renderer.pattern({KEY: value}).partition(KEY)[2].removesuffix(closing)

    after_number_key, found, after_value = written(_NUMBER).partition(str(_NUMBER))
    quote = after_string.removesuffix(after_value)
    if not (found and after_string and after_number_key.strip() and after_string_key.endswith(quote)):
        raise Unreadable("its chat template writes arguments neither as JSON nor as keys and values")
    after_keys, spellings = [after_string_key.removesuffix(quote)], {}
    for json_type, (sample, spelling) in _SAMPLES.items():
        value = re.search(f"(?:{spelling})$", text := written(sample).removesuffix(after_value))
        after_keys.append(text[: value.start()] if value else after_number_key)
        spellings[json_type] = value[0] if value else ""
    true, false = ("True", "False") if spellings["boolean"] == "True" else ("true", "false")
    nothing = renderer.pattern({}).removeprefix(before.removesuffix(before_key)).removesuffix(closing)
    return Pairs(
        before_key=before_key,
        after_keys=tuple(after_keys),
        after_value=after_value,
        separator=between.removesuffix(before_key).removeprefix(after_string),
        nothing=nothing if nothing.isspace() else "",
        quote=quote,
        constants=(true, false, spellings["null"] or "null"),
        sorts_keys=two.find(_OTHER_KEY) < two.find(KEY),
    )
