"""Refuses a request that is too big or contradicts itself, before any work is spent on it."""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from stopline.deployments.messages import ChatPrompt, PreparedPrompt, Prompt, Request
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError


def check_request(request: Request, limits: Limits, vocab_size: int) -> None:
    _check_lists(request, limits)
    _check_choices(request, limits)
    sampling, stops = request.sampling, request.stops
    check_ids("stop_token_ids", stops.token_ids, vocab_size)
    check_ids("stop_words_list", list(chain(*stops.token_sequences)), vocab_size)
    check_ids("bad_words_list", list(chain(*sampling.bad_token_sequences)), vocab_size)
    check_ids("logit_bias", sampling.logit_bias, vocab_size)
    check_ids("allowed_token_ids", sampling.allowed_token_ids, vocab_size)
    _at_most("logprobs", sampling.logprobs or 0, "alternatives", limits, "max_logprobs")
    higher = "max_logprobs" if limits.max_logprobs > limits.max_prompt_logprobs else "max_prompt_logprobs"
    _at_most("prompt_logprobs", sampling.prompt_logprobs or 0, "alternatives", limits, higher)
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


def fit_reply(request: Request, prompts: list[PreparedPrompt], limits: Limits) -> list[PreparedPrompt]:
    """Holds the tokens that a reply lists to their limit. Without `max_tokens`, answers end at it.

    Each choice repeats its prompt's, and a streamed answer's are never all held at once.
    """
    sampling = request.sampling
    per_prompt_token = max(_count_listed(sampling.prompt_logprobs), request.echo) + request.explain
    is_held = not request.stream or request.beams is not None
    per_new_token = _count_listed(sampling.logprobs) * is_held
    for_prompts = request.n * per_prompt_token * sum(len(each.token_ids) for each in prompts)
    if per_new_token and request.max_tokens is None:
        room = (limits.max_reply_tokens - for_prompts) // (request.n * per_new_token * len(prompts))
        room = max(room, sampling.min_tokens, 1)
        prompts = [replace(each, max_tokens=min(each.max_tokens, room)) for each in prompts]
    count = for_prompts + request.n * per_new_token * sum(each.max_tokens for each in prompts)
    if count > limits.max_reply_tokens:
        raise RequestError(
            f"the reply could list {count} tokens, with their alternatives and over all choices, but the "
            f"server's max_reply_tokens is {limits.max_reply_tokens}: "
            "ask for fewer choices, logprobs or tokens",
            "n" if request.n > 1 else "logprobs",
        )
    return prompts


def _count_listed(num_alternatives: int | None) -> int:
    return 0 if num_alternatives is None else 1 + num_alternatives


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(ids), max(ids)) if ids else ():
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
        # Each id that may end a beam is one more candidate for every beam at every step.
        if width > 1:
            _at_most(
                "stop_token_ids", len(request.stops.token_ids), "ids for beams", limits, "max_stop_criteria"
            )
        if request.n > width:
            raise RequestError(f"n ({request.n}) is above beam_width ({width})", "n")
    num_choices = width * len(request.prompts)
    _at_most(field, num_choices, "choices over all prompts", limits, "max_choices")
    # Every choice has its own criteria, which run at each token on a loop that other streams share.
    num_criteria = num_choices * len(request.stops.criteria)
    _at_most("stop_criteria", num_criteria, "criteria over all choices", limits, "max_choices")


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
        if entries:
            _at_most(field, len(entries), "entries", limits, setting)
            _at_most(field, max(map(len, entries)), f"{unit} in one entry", limits, "max_stop_length")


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
    if count and count > (limit := int(getattr(limits, setting))):
        raise RequestError(f"{field} has {count} {unit}, but the server's {setting} is {limit}", field)
