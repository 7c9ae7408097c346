"""Puts together what the probes find."""

import json
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from stopline.deployments.messages.dialect import CallSyntax, Dialect
from stopline.deployments.model.dialect.learning import conventions, shipped
from stopline.deployments.model.dialect.learning.calls import (
    CallRenderer,
    Unreadable,
    derive_syntax,
    learn_call_ending,
)
from stopline.deployments.model.dialect.learning.features import (
    adapt,
    learn_features,
    learn_id_format,
    learn_refused_efforts,
)
from stopline.deployments.model.dialect.learning.layout import learn_layout, learn_reply_endings, learn_switch
from stopline.deployments.model.dialect.learning.probe import (
    ARGUMENTS,
    ASKING,
    NAMES,
    QUESTION,
    TOOLS,
    Prober,
)
from stopline.deployments.model.dialect.learning.proof import prove
from stopline.deployments.model.dialect.writing import write_calls
from stopline.deployments.model.tokenizer.loading import AnyTokenizer
from stopline.deployments.model.transformers_compat import read_response_template


def learn_dialect(
    tokenizer: AnyTokenizer,
    special_tokens: Collection[str],
    eos_tokens: Collection[str] = (),
) -> Dialect:
    """`eos_tokens` are those that the model's files and the settings name."""
    if not tokenizer.chat_template:
        return Dialect()
    added_tokens = dict.fromkeys([*sorted(special_tokens), *tokenizer.get_added_vocab()])
    response_template, has_parser = read_response_template(tokenizer)
    prober = Prober(tokenizer.apply_chat_template)
    adapt(prober)

    own_markers = shipped.read_markers(response_template)
    layout = learn_layout(
        prober, own_markers or conventions.guess_markers(str(tokenizer.chat_template), added_tokens)
    )
    if own_markers and own_markers.reasoning_close not in layout.markers.reasoning_close:
        layout.markers = own_markers
    endings = learn_reply_endings(prober, layout, special_tokens)
    endings |= learn_call_ending(prober, {*endings, *eos_tokens}, special_tokens)
    layout.markers = conventions.add_marker_variants(layout.markers)
    dialect = Dialect(
        markers=layout.markers,
        ending_tokens=tuple(sorted(endings)),
        takes=learn_features(prober, layout.reasoning_field),
        reasoning_field=layout.reasoning_field,
        thinking_switch=learn_switch(prober),
        refused_efforts=learn_refused_efforts(prober),
        id_format=learn_id_format(prober),
    )

    def with_syntax(source: Any, *syntaxes: CallSyntax) -> Dialect:
        if source != "ours":
            variants = conventions.add_call_variants(syntaxes[0], layout.markers, added_tokens)
            syntaxes = (*variants, *syntaxes[1:])
        spelled = json.dumps(msgspec.to_builtins(syntaxes), ensure_ascii=False)
        tokens = [each for each in special_tokens if json.dumps(each, ensure_ascii=False)[1:-1] in spelled]
        return replace(
            dialect, syntaxes=syntaxes, syntax_source=source, refusal="", call_tokens=tuple(sorted(tokens))
        )

    own = shipped.read_syntax(response_template)
    if own and has_parser and not _is_parsed_alike(tokenizer, own):
        own = None
    try:
        if "calls" not in dialect.takes:
            if "tool_calls" in response_template.get("fields", {}):
                raise Unreadable("its response_template spells calls in a way that we cannot follow")
            return with_syntax(*_choose_unwritten(prober, dialect))
        renderer = CallRenderer(prober, layout, {*endings, *eos_tokens})
        derived = derive_syntax(renderer)
        is_same = own is None or any(each.startswith(own.openings[0][:4]) for each in derived.openings)
        found = with_syntax("template", derived, *([] if is_same or own is None else [own]))
        prove(found.syntaxes, layout.markers, renderer.text)
        return found
    except Unreadable as error:
        return with_syntax("response_template", own) if own else replace(dialect, refusal=str(error))


def _choose_unwritten(prober: Prober, dialect: Dialect) -> tuple[Any, ...]:
    """The source and the syntaxes for a template that writes no calls."""
    if "tools" in dialect.takes:
        if taught := conventions.find_taught_syntax(prober.render([ASKING], tools=TOOLS)):
            return "prompt", taught
        if not prober.render([ASKING, prober.calling()], tools=TOOLS):
            raise Unreadable(f"its chat template fails on a call: {prober.error}")
    if not prober.shows([ASKING], QUESTION):
        raise Unreadable("its chat template does not show a user's words")
    return "ours", *conventions.OURS


def _is_parsed_alike(tokenizer: AnyTokenizer, syntax: CallSyntax) -> bool:
    """Whether transformers' own parser reads a call that is written by the syntax."""
    try:
        message = tokenizer.parse_response(write_calls(syntax, [(NAMES[0], ARGUMENTS)]), prefix="")
        [call] = message["tool_calls"]
        function = call.get("function", call)
    except Exception:  # its template is a program too
        return False
    return (function.get("name"), function.get("arguments")) == (NAMES[0], ARGUMENTS)
