"""Finds the markers around reasoning and content, and the tokens that end a reply."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stopline.deployments.messages.dialect import MARKER, Markers
from stopline.deployments.model.dialect.learning.probe import (
    NAMES,
    REPLY,
    THOUGHT,
    TOOLS,
    Prober,
    common_prefix,
    with_reasoning,
)

_FIELDS = ("reasoning_content", "reasoning", "thinking", "content")
_SWITCHES = ("enable_thinking", "thinking")
_NEXT_QUESTION = {"role": "user", "content": "ProbeAgain"}


@dataclass
class TurnLayout:
    markers: Markers
    header: str  # from the user's words up to where the model's turn begins
    reply_lead: str  # likewise, up to a reply's words
    reasoning_field: str | None

    def own_text(self, turn: str) -> str:
        """What the model would write of a turn that has neither reasoning nor content."""
        if turn.startswith(self.reply_lead):
            turn = turn.removeprefix(self.reply_lead)
        else:
            turn = turn.removeprefix(common_prefix(turn, self.header))
        return _without_reasoning(turn, self.markers)


def learn_layout(prober: Prober, fallback: Markers) -> TurnLayout:
    """`fallback` serves if the template never writes reasoning."""
    reply_lead = prober.after_question(prober.reply()).partition(REPLY)[0]
    past_lead = prober.after_question(prober.reply(), _NEXT_QUESTION).partition(REPLY)[0]
    prompt = prober.after_question(add_generation_prompt=True)
    thinking_prompt = prober.after_question(add_generation_prompt=True, **dict.fromkeys(_SWITCHES, True))
    # A template that opens no turn leaves only its turns to compare.
    prompts = [] if prompt == prober.after_question() else [prompt, thinking_prompt]
    header = _shortest_prefix(reply_lead, [past_lead, *prompts])

    markers, field, between = fallback, None, ""
    if shown := _show_reasoning(prober):
        field, before, between = shown
        header = _shortest_prefix(before, [header])
        if opener := before.removeprefix(header).strip() or _find_opener(
            prober, before, thinking_prompt, between
        ):
            space = before.removeprefix(header).partition(opener)[0]
            markers = Markers(opener, between.strip(), lead=space if space.isspace() else "")

    # What comes before a reply's words opens the content, unless the prompt has written it already.
    lead = reply_lead.removeprefix(header)
    if markers.reasoning_open in lead:
        lead = _without_reasoning(lead, markers)
    is_written = prompt.rstrip().endswith((markers.reasoning_open, markers.reasoning_close))
    if lead.strip() and not (is_written and lead.strip() == markers.reasoning_close):
        opener = lead.strip() if MARKER.search(lead) else lead.lstrip()
        closer = markers.reasoning_close.removesuffix(opener).strip()
        markers = replace(markers, answer_opens=(opener,))
        if closer and closer != markers.reasoning_close:  # each part of a turn is a message, closed alike
            markers = replace(markers, reasoning_close=closer, answer_closes=(closer,))
    layout = TurnLayout(markers, header, reply_lead, field)
    _add_preamble(prober, layout)
    return layout


def learn_switch(prober: Prober) -> str:
    for name in _SWITCHES:
        on, off = (
            prober.render([_NEXT_QUESTION], add_generation_prompt=True, **{name: v}) for v in (True, False)
        )
        if on != off:
            return name
    return _SWITCHES[0]


def learn_reply_endings(prober: Prober, layout: TurnLayout, special_tokens: Collection[str]) -> set[str]:
    """The special token that follows an assistant's words: it closes the turn, or else opens the next.

    One that also stands between the parts of a turn ends nothing. The layout gains it as a closing marker.
    """
    markers, endings = layout.markers, set()
    inner = "".join((markers.reasoning_open, markers.reasoning_close, *markers.answer_opens))
    inner += _find_content_closer(prober, markers, special_tokens)
    for more in ((), (_NEXT_QUESTION,)):
        after = prober.after_question(prober.reply(), *more).partition(REPLY)[2].lstrip()
        after = after.partition(_NEXT_QUESTION["content"])[0]
        first = leading_token(after, special_tokens)
        if first and first not in inner:
            endings.add(first)
        elif not more and after and (first or markers.answer_opens):
            found = [
                (after.index(each), each) for each in special_tokens if each in after and each not in inner
            ]
            start, ending = min(found, default=(len(after), ""))
            endings.update(filter(None, [ending]))
            closer = after[:start].strip()
            if closer and not any(each.startswith(closer) for each in markers.answer_closes):
                layout.markers = replace(markers, answer_closes=(*markers.answer_closes, closer))
    return endings


def _find_content_closer(prober: Prober, markers: Markers, special_tokens: Collection[str]) -> str:
    """A special token that closes the content, before the one that closes every turn."""
    after = prober.after_question(prober.reply()).partition(REPLY)[2].lstrip()
    first = leading_token(after, special_tokens)
    is_followed = leading_token(after.removeprefix(first).lstrip(), special_tokens)
    is_for_replies = first not in prober.after_question(add_generation_prompt=True)
    return first if markers.answer_opens and is_followed and is_for_replies else ""


def leading_token(text: str, tokens: Collection[str]) -> str:
    return max(filter(text.startswith, tokens), key=len, default="")


def _shortest_prefix(text: str, others: list[str]) -> str:
    """An empty text stands for a conversation that the template refused."""
    return min((common_prefix(text, other) for other in others if other), key=len, default=text)


def _show_reasoning(prober: Prober) -> tuple[str, str, str] | None:
    """The field that the template takes reasoning from, the text before it, and the text that closes it."""
    switches: list[dict[str, Any]] = [{}, dict.fromkeys(_SWITCHES, True)]
    for has_call, variables, field in itertools.product((False, True), switches, _FIELDS):
        # Some templates keep reasoning only beside a call.
        message = with_reasoning(prober.calling() if has_call else prober.reply(), field, THOUGHT)
        turn = prober.after_question(message, **variables | ({"tools": TOOLS} if has_call else {}))
        before, found, after = turn.partition(THOUGHT)
        between, following, _ = after.partition(NAMES[0] if has_call else REPLY)
        if not (found and following and between.strip()) or "'type'" in before or '"type"' in before:
            continue
        if not has_call:
            return field, before, between
        if closer := MARKER.match(between.lstrip()):
            return field, before, closer[0]
    return None


def _find_opener(prober: Prober, before: str, thinking_prompt: str, closer: str) -> str:
    """For a template whose every turn has the opening marker, or whose prompt alone has."""
    opener = thinking_prompt.removeprefix(common_prefix(thinking_prompt, before)).strip()
    if opener not in closer:
        return opener
    plain_prompt = prober.after_question(add_generation_prompt=True, **dict.fromkeys(_SWITCHES, False))
    shared = common_prefix(before, plain_prompt)
    if shared.strip() and MARKER.search(opener := before.removeprefix(shared).strip()):
        return opener
    last = (MARKER.findall(before) or [""])[-1]
    return last if before.rstrip().endswith(last) else ""


def _add_preamble(prober: Prober, layout: TurnLayout) -> None:
    """Where content has markers, the words before a call may have an opening marker of their own."""
    markers = layout.markers
    lead, found, _ = prober.after_question(prober.calling(content=REPLY), tools=TOOLS).partition(REPLY)
    opener = lead.removeprefix(layout.header).strip()
    is_known = opener.startswith((markers.reasoning_open, *markers.answer_opens))
    if markers.answer_closes and found and opener and not is_known and NAMES[0] not in lead:
        layout.markers = replace(markers, answer_opens=(*markers.answer_opens, opener))


def _without_reasoning(text: str, markers: Markers) -> str:
    """Drops what a template writes for empty reasoning: either marker, or both."""
    for marker in (markers.reasoning_open, markers.reasoning_close):
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text
