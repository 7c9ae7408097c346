"""Turns a batch of Triton inputs into the server's requests."""

from typing import Any

from stopline.app.api.http.body import parse_embedded
from stopline.app.api.http.middleware import Arrival
from stopline.app.api.schema.formats import only_format, read_formats
from stopline.app.api.triton.models import word_lists
from stopline.app.api.triton.models.batch import InputBatch
from stopline.app.api.triton.models.inputs import GenerationInputs, word_bias
from stopline.app.graph.settings import Settings
from stopline.deployments.messages import (
    Beams,
    OutputFormat,
    Prompt,
    Request,
    Sampling,
    Stops,
    TextPrompt,
    TokenPrompt,
)
from stopline.deployments.messages.errors import RequestError

_PROMPT_FIELDS = {"text_input", "add_special_tokens", "input_ids", "input_lengths"}
# These decide which tensors a response has and their shapes, so the rows of a batch must agree on them.
_REPLY_FIELDS = {"stream", "beam_width", "num_return_sequences", "explain"} | {
    name for name in GenerationInputs.model_fields if name.startswith("return_")
}


def make_requests(
    batch: InputBatch[GenerationInputs], arrival: Arrival, settings: Settings, *, can_stream: bool
) -> list[Request]:
    """One request if the rows differ only in their prompts, and otherwise one for each row."""
    if unequal := sorted(batch.varying_fields & _REPLY_FIELDS):
        raise RequestError(f"{unequal[0]} must be the same for every row of a batch", unequal[0])
    first = batch.rows[0]
    prompts = [_prompt(row) for row in batch.rows]
    if batch.varying_fields <= _PROMPT_FIELDS:
        return [_request(first, prompts, arrival, settings, can_stream)]

    batch.check_repeated_size(settings)
    num_choices = len(prompts) * max(first.beam_width, first.num_return_sequences or 1)
    if num_choices > settings.max_choices:
        raise RequestError(f"the batch asks for {num_choices} answers; max_choices is {settings.max_choices}")
    return [
        _request(row, [prompt], Arrival(f"{arrival.id}.{index}", arrival.at), settings, can_stream)
        for index, (row, prompt) in enumerate(zip(batch.rows, prompts, strict=True))
    ]


def _prompt(row: GenerationInputs) -> Prompt:
    if row.text_input is not None:
        return TextPrompt(row.text_input, row.add_special_tokens)
    if row.input_ids is None:
        raise RequestError("text_input must be a string in every row", "text_input")
    return TokenPrompt(row.prompt_ids)


def _request(
    row: GenerationInputs, prompts: list[Prompt], arrival: Arrival, settings: Settings, can_stream: bool
) -> Request:
    beams = Beams(row.beam_width, row.length_penalty) if row.beam_width > 1 else None
    n = row.num_return_sequences or row.beam_width
    if beams and n > beams.width:
        raise RequestError(
            f"num_return_sequences must be at most beam_width, {beams.width}", "num_return_sequences"
        )
    return row.make_request(
        arrival,
        prompts=prompts,
        max_tokens=row.max_tokens if row.max_completion_tokens is None else row.max_completion_tokens,
        n=n,
        beams=beams,
        sampling=_sampling(row, settings.triton_defaults),
        unsent_sampling=(),  # Triton's clients count on its defaults
        word_bias=word_bias(row.embedding_bias_words, row.embedding_bias_weights),
        stops=_stops(row, settings.triton_defaults),
        output_format=_output_format(row, settings),
        echo=_echoes(row, settings.triton_defaults),
        priority=row.priority - 2**31 if row.priority else 0,  # Triton's levels all come before no level
        stream=row.stream and can_stream and not beams,  # which beams win is known only at the end
    )


def _echoes(row: GenerationInputs, triton_defaults: bool) -> bool:
    if row.echo is not None:
        if row.echo == row.exclude_input_in_output:
            raise RequestError("echo and exclude_input_in_output contradict each other", "echo")
        return row.echo
    if triton_defaults:
        return not row.stream and not row.exclude_input_in_output
    return row.exclude_input_in_output is False


def _sampling(row: GenerationInputs, triton_defaults: bool) -> Sampling:
    if row.do_sample is False:
        temperature = 0.0
    elif row.do_sample or row.top_k > 0 or row.top_p > 0:
        temperature = 1.0 if row.temperature is None else row.temperature
    else:
        temperature = 0.0 if triton_defaults else row.temperature or 0.0
    logit_bias = {token_id: bias for token_id, bias in enumerate(row.embedding_bias) if bias}
    for key, bias in row.logit_bias.items():
        logit_bias[int(key)] = logit_bias.get(int(key), 0.0) + bias
    bad_words, bad_sequences = _read_word_list("bad_words_list", row.bad_words_list)
    return row.make_sampling(
        temperature=temperature,
        top_k=max(row.top_k, 0),
        top_p=row.top_p if row.top_p > 0 else 1.0,
        seed=row.seed,
        presence_penalty=row.presence_penalty,
        frequency_penalty=row.frequency_penalty,
        logit_bias=logit_bias,
        bad_words=(*row.bad_words, *bad_words),
        bad_token_sequences=bad_sequences,
        logprobs=0 if row.return_log_probs or row.return_cumulative_logprob else None,
    )


def _stops(row: GenerationInputs, triton_defaults: bool) -> Stops:
    words, sequences = _read_word_list("stop_words_list", row.stop_words_list)
    end_ids = [] if row.end_id is None or row.end_id == -1 else [row.end_id]
    chose_inclusion = "include_stop_str_in_output" in row.model_fields_set
    return row.make_stops(
        [*row.stop_words, *words, *(word for word in row.stop if isinstance(word, str))],
        token_ids=(*row.stop_token_ids, *end_ids),
        token_sequences=sequences,
        include_match=row.include_stop_str_in_output if chose_inclusion else triton_defaults,
        ignore_eos=row.ignore_eos or row.end_id == -1 or (triton_defaults and bool(end_ids)),
    )


def _read_word_list(name: str, values: list[Any]) -> tuple[list[str], tuple[tuple[int, ...], ...]]:
    """Its words if it holds text, and otherwise its token sequences."""
    if values and isinstance(values[0], str):
        return values, ()
    return [], word_lists.unpack(name, values)


def _output_format(row: GenerationInputs, settings: Settings) -> OutputFormat | None:
    formats = read_formats({"response_format": row.response_format})
    if guide := _guide(row, settings):
        formats["guided_decoding_guide_type"] = guide
    return only_format(formats)


def _guide(row: GenerationInputs, settings: Settings) -> OutputFormat | None:
    kind, guide, field = row.guided_decoding_guide_type, row.guided_decoding_guide, "guided_decoding_guide"
    if kind in ("", "json"):
        if guide:
            raise RequestError(f"{field} needs a {field}_type of json_schema, regex or ebnf_grammar", field)
        return OutputFormat("json_object") if kind else None
    if guide == "":
        raise RequestError(f"{field}_type {kind} needs a {field}", field)
    if kind == "json_schema":
        return OutputFormat(kind, parse_embedded(guide, field, settings) if isinstance(guide, str) else guide)
    if not isinstance(guide, str):
        raise RequestError(f"{field} must be a string for {field}_type {kind}", field)
    return OutputFormat("regex" if kind == "regex" else "grammar", guide)
