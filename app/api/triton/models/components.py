"""`preprocessing` and `postprocessing`, for clients that drive `tensorrt_llm` with token ids."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Annotated, TypeVar

from pydantic import Field

from stopline.app.api.schema.fields import Words
from stopline.app.api.schema.validation import Int, Items, TokenId
from stopline.app.api.triton.models import word_lists
from stopline.app.api.triton.models.base import InferContext, Response, Responses, TritonModel
from stopline.app.api.triton.models.batch import InputBatch
from stopline.app.api.triton.models.inputs import EndId, word_bias
from stopline.app.api.triton.models.specs import ModelInputs, TensorSpec, Wire
from stopline.app.api.triton.tensors import Tensor, padded
from stopline.app.ingress.service import Service
from stopline.deployments.messages import TextPrompt
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError

Item = TypeVar("Item")
Result = TypeVar("Result")

CALLS_AT_ONCE = 8  # so that one large batch leaves the preprocessor room for other requests


class PreprocessingInputs(ModelInputs):
    subjects = ("QUERY",)

    QUERY: str | None = None
    REQUEST_OUTPUT_LEN: TokenId | None = None
    STOP_WORDS_DICT: Words = Field(default_factory=list)
    BAD_WORDS_DICT: Words = Field(default_factory=list)
    EMBEDDING_BIAS_WORDS: Items[str] = Field(default_factory=list)
    EMBEDDING_BIAS_WEIGHTS: Items[Annotated[float, Field(ge=-1e30, le=1e30)]] = Field(default_factory=list)
    END_ID: EndId | None = None
    PAD_ID: Int | None = None


class PostprocessingInputs(ModelInputs):
    subjects = ("TOKENS_BATCH",)
    has_rows = False
    # Older ensembles pass these through.
    bookkeeping = ModelInputs.bookkeeping | {"CUM_LOG_PROBS", "OUTPUT_LOG_PROBS", "BATCH_INDEX"}

    TOKENS_BATCH: Annotated[Items[Int] | None, Wire("INT32", (-1, -1))] = None
    SEQUENCE_LENGTH: Items[TokenId] = Field(default_factory=list)
    skip_special_tokens: bool = True


async def _preprocess(batch: InputBatch[PreprocessingInputs], context: InferContext) -> Responses:
    service, rows = context.service, batch.rows
    limits, model = service.settings, service.model
    batch.check_repeated_size(limits)
    if any(row.QUERY is None for row in rows):
        raise RequestError("QUERY must be a string in every row", "QUERY")
    word_ids = await _tokenize_words(service, rows)
    tokens = await _call_each(service.tokenize, [TextPrompt(row.QUERY or "") for row in rows])
    prompts = [[token.id for token in prompt] for prompt in tokens]
    _check_size("INPUT_ID", len(rows) * max(map(len, prompts)), limits)
    eos_id = next(iter(model.eos_token_ids), -1)

    def column(values: Iterable[int]) -> Tensor:
        return Tensor("INT32", (len(rows), 1), list(values))

    def word_list(name: str, words_by_row: list[list[str]]) -> Tensor:
        sequences = [[word_ids[word] for word in words] for words in words_by_row]
        _check_size(name, 2 * len(rows) * max(sum(map(len, row)) for row in sequences), limits)
        return word_lists.pack(sequences)

    pad_ids = [eos_id if row.PAD_ID is None else row.PAD_ID for row in rows]
    yield Response(
        {
            "INPUT_ID": padded("INT32", (len(rows),), prompts, pad_ids[0]),
            "REQUEST_INPUT_LEN": column(map(len, prompts)),
            "REQUEST_OUTPUT_LEN": column(
                model.max_seq_len if row.REQUEST_OUTPUT_LEN is None else row.REQUEST_OUTPUT_LEN
                for row in rows
            ),
            "STOP_WORDS_IDS": word_list("STOP_WORDS_IDS", [row.STOP_WORDS_DICT for row in rows]),
            "BAD_WORDS_IDS": word_list("BAD_WORDS_IDS", [row.BAD_WORDS_DICT for row in rows]),
            "EMBEDDING_BIAS": _embedding_bias(service, rows, word_ids),
            "OUT_END_ID": column(eos_id if row.END_ID is None else row.END_ID for row in rows),
            "OUT_PAD_ID": column(pad_ids),
        }
    )


async def _tokenize_words(service: Service, rows: list[PreprocessingInputs]) -> dict[str, list[int]]:
    """Each word's ids, on its own and without special tokens."""
    limits = service.settings
    words: set[str] = set()
    for name in ("STOP_WORDS_DICT", "BAD_WORDS_DICT", "EMBEDDING_BIAS_WORDS"):
        listed = set().union(*(getattr(row, name) for row in rows)) - {""}
        if len(listed) > limits.max_stops:
            raise RequestError(f"{name} has {len(listed)} words; max_stops is {limits.max_stops}", name)
        if max(map(len, listed), default=0) > limits.max_stop_length:
            raise RequestError(
                f"{name} has a word longer than max_stop_length, {limits.max_stop_length}", name
            )
        words |= listed
    prompts = [TextPrompt(word, add_special_tokens=False) for word in words]
    tokens = await _call_each(service.tokenize, prompts)
    return {prompt.text: [token.id for token in own] for prompt, own in zip(prompts, tokens, strict=True)}


def _embedding_bias(
    service: Service, rows: list[PreprocessingInputs], word_ids: dict[str, list[int]]
) -> Tensor:
    biases = [word_bias(row.EMBEDDING_BIAS_WORDS, row.EMBEDDING_BIAS_WEIGHTS) for row in rows]
    width = service.model.vocab_size if any(biases) else 0
    _check_size("EMBEDDING_BIAS", len(rows) * width, service.settings)
    values = [0.0] * (len(rows) * width)
    for row, bias in enumerate(biases):
        for word, weight in bias.items():
            for token_id in set(word_ids[word]):
                if token_id < width:  # a tokenizer may have tokens that the model lacks
                    values[row * width + token_id] += weight
    return Tensor("FP32", (len(rows), width), values)


async def _postprocess(batch: InputBatch[PostprocessingInputs], context: InferContext) -> Responses:
    (inputs,) = batch.rows
    ids, lengths, limits = inputs.TOKENS_BATCH or [], inputs.SEQUENCE_LENGTH, context.service.settings
    if len(lengths) > limits.max_choices:
        raise RequestError(f"there are {len(lengths)} sequences; max_choices is {limits.max_choices}")
    if not lengths or len(ids) % len(lengths) or max(lengths) > len(ids) // len(lengths):
        raise RequestError(
            "SEQUENCE_LENGTH must give the length of each row of TOKENS_BATCH", "SEQUENCE_LENGTH"
        )
    width = len(ids) // len(lengths)
    sequences = [ids[row * width : row * width + length] for row, length in enumerate(lengths)]
    texts = await _call_each(
        lambda row: context.service.detokenize(row, inputs.skip_special_tokens), sequences
    )
    yield Response({"OUTPUT": Tensor("BYTES", (len(texts),), texts)})


async def _call_each(call: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    results: list[Result] = []
    for start in range(0, len(items), CALLS_AT_ONCE):
        results += await asyncio.gather(*map(call, items[start : start + CALLS_AT_ONCE]))
    return results


def _check_size(name: str, num_elements: int, limits: Limits) -> None:
    if num_elements > limits.max_tensor_elements:
        raise RequestError(
            f"{name} would have {num_elements} elements; max_tensor_elements is {limits.max_tensor_elements}"
        )


PREPROCESSING = TritonModel(
    kind=PreprocessingInputs,
    required=("QUERY",),
    outputs=(
        TensorSpec("INPUT_ID", "INT32", (-1,)),
        TensorSpec("REQUEST_INPUT_LEN", "INT32"),
        TensorSpec("REQUEST_OUTPUT_LEN", "INT32"),
        TensorSpec("STOP_WORDS_IDS", "INT32", (2, -1)),
        TensorSpec("BAD_WORDS_IDS", "INT32", (2, -1)),
        TensorSpec("EMBEDDING_BIAS", "FP32", (-1,)),
        TensorSpec("OUT_END_ID", "INT32"),
        TensorSpec("OUT_PAD_ID", "INT32"),
    ),
    respond=_preprocess,
)
POSTPROCESSING = TritonModel(
    kind=PostprocessingInputs,
    required=("TOKENS_BATCH", "SEQUENCE_LENGTH"),
    outputs=(TensorSpec("OUTPUT", "BYTES", (-1,)),),
    respond=_postprocess,
)
