"""Refuses a request that is too big or contradicts itself, before any work is spent on it."""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

import msgspec

from stopline.deployments.config import Limits
from stopline.deployments.errors import RequestError
from stopline.deployments.messages import ChatPrompt, Prompt, Request


def check_request(request: Request, limits: Limits, vocab_size: int) -> None:
    _check_choices(request, limits)
    _check_lists(request, limits)
    sampling, stops = request.sampling, request.stops
    check_ids("stop_token_ids", stops.token_ids, vocab_size)
    check_ids("stop_words_list", list(chain(*stops.token_sequences)), vocab_size)
    check_ids("bad_words_list", list(chain(*sampling.bad_token_sequences)), vocab_size)
    check_ids("logit_bias", sampling.logit_bias, vocab_size)
    check_ids("allowed_token_ids", sampling.allowed_token_ids, vocab_size)
    _at_most("logprobs", sampling.logprobs or 0, "alternatives", limits, "max_logprobs")
    _at_most("prompt_logprobs", sampling.prompt_logprobs or 0, "alternatives", limits, "max_logprobs")
    if request.output_format is not None:
        _check_size("response_format", request.output_format.value, limits)
    if request.max_tokens is not None and sampling.min_tokens > request.max_tokens:
        raise RequestError(
            f"min_tokens ({sampling.min_tokens}) is above max_tokens ({request.max_tokens})", "min_tokens"
        )
    for prompt in request.prompts:
        _check_prompt_kind(request, prompt)


def check_tools(prompt: ChatPrompt, limits: Limits) -> None:
    if prompt.tools:
        _check_size("tools", prompt.tools, limits)


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise RequestError(
                f"{field} has the token id {extreme}; ids run from 0 to {vocab_size - 1}", field
            )


def _check_choices(request: Request, limits: Limits) -> None:
    if not request.prompts:
        raise RequestError("the request has no prompt", "prompt")
    _at_most("prompt", len(request.prompts), "prompts", limits, "max_prompts")
    _at_most("n", request.n, "choices", limits, "max_n")
    field, width = "n", request.n
    if request.beams is not None:
        field, width = "beam_width", request.beams.width
        _at_most(field, width, "beams", limits, "max_beam_width")
        if request.n > width:
            raise RequestError(f"n ({request.n}) is above beam_width ({width})", "n")
    _at_most(field, width * len(request.prompts), "choices over all prompts", limits, "max_choices")


def _check_lists(request: Request, limits: Limits) -> None:
    sampling, stops = request.sampling, request.stops
    _at_most("stop_token_ids", len(stops.token_ids), "ids", limits, "max_stops")
    _at_most("stop_criteria", len(stops.criteria), "criteria", limits, "max_stop_criteria")
    lists: Iterable[tuple[str, Collection[Any], str, str]] = (
        ("stop", stops.strings, "characters", "max_stops"),
        ("stop_regex", stops.patterns, "characters", "max_stop_criteria"),
        ("stop_words_list", stops.token_sequences, "tokens", "max_stops"),
        ("bad_words", sampling.bad_words, "characters", "max_stops"),
        ("bad_words_list", sampling.bad_token_sequences, "tokens", "max_stops"),
        ("embedding_bias_words", request.word_bias, "characters", "max_stops"),
    )
    for field, entries, unit, setting in lists:
        _at_most(field, len(entries), "entries", limits, setting)
        _at_most(field, max(map(len, entries), default=0), f"{unit} in one entry", limits, "max_stop_length")


def _check_prompt_kind(request: Request, prompt: Prompt) -> None:
    if isinstance(prompt, ChatPrompt):
        if request.echo and not prompt.continue_final_message:
            raise RequestError("in chat, echo needs a last message that is continued", "echo")
    elif request.max_reasoning_tokens is not None:
        raise RequestError("max_reasoning_tokens applies only to chat", "max_reasoning_tokens")


def _check_size(field: str, value: Any, limits: Limits) -> None:
    try:
        size = len(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not JSON: {error}", field) from None
    _at_most(field, size, "bytes", limits, "max_schema_size")


def _at_most(field: str, count: int, unit: str, limits: Limits, setting: str) -> None:
    if count > (limit := int(getattr(limits, setting))):
        raise RequestError(f"{field} has {count} {unit}, but the server's {setting} is {limit}", field)
