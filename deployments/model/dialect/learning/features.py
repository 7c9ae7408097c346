"""Finds which conversations a template renders without refusing them or losing a part."""

import re
from typing import Any

from stopline.deployments.messages.dialect import EFFORTS, Effort, Feature
from stopline.deployments.model.dialect.learning.probe import (
    ARGUMENTS,
    ASKING,
    IDS,
    NAMES,
    QUESTION,
    REPLY,
    RESULT,
    THOUGHT,
    TOOLS,
    VALUE,
    Prober,
    with_reasoning,
)

_RULE, _MORE = "ProbeRule", "ProbeMore"
_NAMED_ID = "functions.{name}:{number}"


def adapt(prober: Prober) -> None:
    """Settles how the probes must be written for this template to show them."""
    if not prober.render([ASKING]) and prober.render([ASKING], tools=TOOLS):
        prober.variables = {"tools": TOOLS}
    if not prober.after_question(prober.reply()) and prober.after_question(
        prober.reply(reasoning_content="")
    ):
        prober.reply_fields = {"reasoning_content": ""}
    turn = prober.after_question(prober.calling(), tools=TOOLS)
    if VALUE not in turn or repr(ARGUMENTS) in turn:
        prober.has_text_arguments = True
        turn = prober.after_question(prober.calling(), tools=TOOLS)
        prober.has_text_arguments = VALUE in turn
    if IDS[0] in turn and NAMES[0] not in turn:  # so the id has to carry the name
        prober.ids = tuple(_NAMED_ID.format(name=name, number=i) for i, name in enumerate(NAMES))


def learn_id_format(prober: Prober) -> str | None:
    """For a template that names a call by a label, and its result by the id that it is given."""
    if prober.ids != IDS:
        return _NAMED_ID
    call, _, result = prober.after_question(prober.calling(), prober.result(), tools=TOOLS).partition(VALUE)
    label = re.search(rf"([\w.]*){NAMES[0]}(\W)0", call)
    return f"{label[1]}{{name}}{label[2]}{{index}}" if label and IDS[0] in result else None


def learn_refused_efforts(prober: Prober) -> tuple[Effort, ...]:
    def is_taken(**variables: object) -> bool:
        return prober.shows([ASKING], QUESTION, **variables)

    if not is_taken():  # then the effort is not what it objects to
        return ()
    return tuple(
        each for each in EFFORTS if not is_taken(reasoning_effort=each, enable_thinking=each != "none")
    )


def learn_features(prober: Prober, reasoning_field: str | None) -> frozenset[Feature]:
    shows, reply, call, result = prober.shows, prober.reply(), prober.calling(), prober.result()
    system, more = {"role": "system", "content": _RULE}, {"role": "user", "content": _MORE}
    later = {"role": "system", "content": _MORE}
    both = prober.calling(ARGUMENTS, {"other": _MORE})
    long_id = {"id": "call_" + "x" * 24}
    renamed = [
        call | {"tool_calls": [call["tool_calls"][0] | long_id]},
        result | {"tool_call_id": long_id["id"]},
    ]
    thinking = with_reasoning(prober.calling(content=REPLY), reasoning_field or "reasoning_content", THOUGHT)
    responses = {"tool_responses": [{"name": NAMES[0], "response": RESULT}]}

    def shows_calls(messages: list[dict[str, Any]], *texts: str) -> bool:
        return shows([ASKING, *messages], QUESTION, *texts, tools=TOOLS)

    def with_role(role: str) -> str:
        return prober.after_question(call, result | {"role": role}, tools=TOOLS)

    def needs_list(messages: list[dict[str, Any]], text: str) -> bool:
        return not shows(messages, text, tools=None) and shows(messages, text, tools=[])

    takes_result = bool(prober.after_question(call, result, tools=TOOLS))
    answers = [result] if takes_result else [{"role": "user", "content": RESULT}]
    has_calls = shows_calls([call, *answers], NAMES[0]) and shows_calls([call, *answers], VALUE)
    knows_tool_role = with_role("tool") != with_role("ProbeRole").replace("ProbeRole", "tool")
    findings: dict[Feature, bool] = {
        "system": shows([system, ASKING], _RULE) and shows([system, ASKING], QUESTION),
        "system_without_question": shows(
            [system, ASKING, *([call, result] if has_calls and takes_result else [reply])], _RULE
        ),
        "system_alone": shows([system], _RULE),
        "later_system": shows([system, later, ASKING], _RULE, _MORE, QUESTION)
        and shows([system, ASKING, reply, later, ASKING], _RULE, REPLY, _MORE, QUESTION)
        and shows([ASKING, later], QUESTION, _MORE),
        "neighbours": shows(
            [ASKING, more, reply, prober.reply(RESULT), ASKING], QUESTION, _MORE, REPLY, RESULT
        ),
        "assistant_first": shows([reply, ASKING], REPLY, QUESTION),
        "call_first": shows([system, call, *answers], VALUE, tools=TOOLS),
        "empty_reply": shows([ASKING, prober.reply(""), more], QUESTION, _MORE),
        "reply_without_reasoning": not prober.reply_fields,
        "tools": shows([ASKING], NAMES[0], NAMES[1], tools=TOOLS),
        "no_tools": not needs_list([ASKING], QUESTION),
        "calls_with_no_tools": not needs_list([ASKING, call, *answers], VALUE),
        "calls": has_calls,
        "parallel_calls": shows_calls([both, result, prober.result(1, REPLY)], VALUE, _MORE, RESULT, REPLY),
        "object_arguments": not prober.has_text_arguments,
        "text_arguments": shows_calls([prober.calling(cut := '{"probe": "'), result], cut),
        "any_id": shows_calls(renamed, VALUE),
        "content_and_calls": shows_calls([prober.calling(content=REPLY), *answers], REPLY, RESULT),
        "reasoning_content_and_calls": shows_calls([thinking, result], VALUE),
        "results": shows_calls([call if has_calls else reply, result], RESULT),
        "results_in_call_turn": not knows_tool_role and shows_calls([call | responses], VALUE, RESULT),
        "lone_results": shows_calls([reply, renamed[1], more], RESULT, _MORE)
        and shows_calls([call, result, more], RESULT, _MORE)
        and shows([result, ASKING], RESULT, QUESTION, tools=TOOLS),
        "question_after_results": shows_calls([call, result, more], RESULT, _MORE),
    }
    return frozenset(feature for feature, is_taken in findings.items() if is_taken)
