"""Turns the deltas of an answer into output tensors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stopline.app.api.schema.fields import explanation_field
from stopline.app.api.triton.models.inputs import GenerationInputs
from stopline.app.api.triton.models.specs import TensorSpec
from stopline.app.api.triton.tensors import Tensor, padded
from stopline.deployments.messages import Delta, Request, TokenPrompt

# LiteLLM reads a reply's first output as the answer, so these come first.
TEXT_OUTPUTS = (TensorSpec("text_output", "BYTES", (-1,)),)
ID_OUTPUTS = (TensorSpec("output_ids", "INT32", (-1, -1)), TensorSpec("sequence_length", "INT32", (-1,)))
COMMON_OUTPUTS = (
    TensorSpec("finish_reason", "BYTES", (-1,)),
    TensorSpec("stop_reason", "BYTES", (-1,)),
    TensorSpec("explanation", "BYTES", (-1,)),
    TensorSpec("cum_log_probs", "FP32", (-1,)),
    TensorSpec("output_log_probs", "FP32", (-1, -1)),
    TensorSpec("cumulative_logprob", "FP32", (-1,)),
    TensorSpec("batch_index", "INT32", (-1,)),
    TensorSpec("sequence_index", "INT32", (-1,)),
    TensorSpec("num_input_tokens", "INT32", (-1,)),
    TensorSpec("num_output_tokens", "INT32", (-1,)),
    TensorSpec("weight_version", "BYTES", (-1,)),
)
_DATATYPES = {spec.name: spec.datatype for spec in (*TEXT_OUTPUTS, *ID_OUTPUTS, *COMMON_OUTPUTS)}
PADDING = -1
_NO_SCORE = -1e38  # below any beam's, in FP32 and in JSON, which has no minus infinity


class OutputWriter:
    """Writes the responses to one batch. A delta's `index` counts through the whole batch's choices."""

    def __init__(
        self, options: GenerationInputs, requests: Sequence[Request], *, as_ids: bool, eos_ids: Sequence[int]
    ) -> None:
        """`eos_ids` are never given as a stop reason."""
        self._options = options
        self._eos_ids = eos_ids
        self._as_ids = as_ids
        self._n = requests[0].n
        self._has_beams = requests[0].beams is not None
        # No limit has been applied to `n` yet, so nothing here may grow with it.
        self._echo_ids = [
            prompt.token_ids if request.echo and isinstance(prompt, TokenPrompt) else []
            for request in requests
            for prompt in request.prompts
        ]
        self.num_choices = len(self._echo_ids) * self._n
        self._echoed: set[int] = set()
        self._versions: dict[int, str] = {}  # by prompt, since a batch's rows may be requests of their own
        self._total_logprobs: defaultdict[int, float] = defaultdict(float)
        self._scores_tokens = options.return_log_probs or options.return_cumulative_logprob

    def note_admission(self, delta: Delta) -> None:
        if delta.admission and delta.admission.weight_version is not None:
            self._versions[delta.index // self._n] = delta.admission.weight_version

    def shows(self, delta: Delta) -> bool:
        """False for a delta whose text is all held back, unless the tokens themselves are wanted."""
        shows_tokens = self._as_ids or self._scores_tokens or self._options.return_num_output_tokens
        return bool(delta.text or delta.finish or (shows_tokens and delta.token_ids))

    def write(self, deltas: Sequence[Delta]) -> dict[str, Tensor]:
        """`deltas` are one choice's, or one for every choice of some prompts, in order."""
        options, outputs = self._options, {}
        # As many beams as were found. Only a prompt with fewer than another's is padded.
        width = 1 + max(delta.index % self._n for delta in deltas if not delta.is_padding)
        deltas = [delta for delta in deltas if delta.index % self._n < width]
        flat = (len(deltas),)
        grid = (1, 1) if len(deltas) == 1 else (len(deltas) // width, width)  # [prompts, choices]

        def put(name: str, shape: tuple[int, ...], values: list[Any]) -> None:
            outputs[name] = Tensor(_DATATYPES[name], shape, values)

        def put_padded(name: str, rows: list[list[Any]]) -> None:
            outputs[name] = padded(_DATATYPES[name], grid, rows, PADDING)

        if self._as_ids:
            ids = [[] if each.is_padding else self._take_echo(each.index) + each.token_ids for each in deltas]
            put_padded("output_ids", ids)
            put("sequence_length", grid, [len(row) for row in ids])
        else:
            put("text_output", flat, [delta.text for delta in deltas])
        ends = [None if delta.is_padding else delta.finish for delta in deltas]
        put("finish_reason", flat, [finish and finish.vllm_reason for finish in ends])
        reasons = [delta.finish and delta.finish.stop_reason for delta in deltas]
        put("stop_reason", flat, [None if reason in self._eos_ids else reason for reason in reasons])
        if self._versions:
            put("weight_version", flat, [self._versions.get(delta.index // self._n) for delta in deltas])

        finishes = [delta.finish for delta in deltas if delta.finish]
        if finishes and options.explain:
            put("explanation", flat, [explanation_field(finish).get("explanation") for finish in finishes])
        if finishes and options.return_num_input_tokens:
            put("num_input_tokens", grid, [finish.prompt_tokens for finish in finishes])
        if options.return_num_output_tokens:
            put("num_output_tokens", grid, [len(delta.token_ids) for delta in deltas])

        if self._scores_tokens:
            logprobs = [[token.logprob or 0.0 for token in delta.logprobs or ()] for delta in deltas]
            for delta, row in zip(deltas, logprobs, strict=True):
                self._total_logprobs[delta.index] += _NO_SCORE if delta.is_padding else sum(row)
            totals = [self._total_logprobs[delta.index] for delta in deltas]
            if options.return_log_probs:
                put("cum_log_probs", grid, totals)
                put_padded("output_log_probs", logprobs)
            if options.return_cumulative_logprob:
                put("cumulative_logprob", flat, totals)

        if self.num_choices > self._n:
            step = grid[1] if self._has_beams else 1  # a prompt's beams share one index
            put(
                "batch_index",
                (grid[0], grid[1] // step),
                [delta.index // self._n for delta in deltas[::step]],
            )
        if self._n > 1 and not self._has_beams:
            put("sequence_index", grid, [delta.index % self._n for delta in deltas])
        return outputs

    def _take_echo(self, index: int) -> list[int]:
        if index in self._echoed:
            return []
        self._echoed.add(index)
        return self._echo_ids[index // self._n]
