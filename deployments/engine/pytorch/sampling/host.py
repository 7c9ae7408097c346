"""Turns a step's logits into each sequence's new tokens, their scores and its end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from stopline.deployments.engine.logits.draw import NO_TOKEN, Draw
from stopline.deployments.engine.logits.rules import no_token_failure
from stopline.deployments.engine.logits.scores import look_up, process_logprobs
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.messages import Output
from stopline.deployments.messages.errors import ServingError


@dataclass(slots=True)
class _Cursor:
    """A sequence that has a row of logits to draw from."""

    sequence: Sequence
    output: Output
    row: int
    draft: list[int]  # the tokens that the following rows assume


def sample(batch: list[Work], logits: torch.Tensor, draw: Draw) -> list[Output]:
    """Appends new tokens to the batch's sequences. Overwrites the logits.

    A draft is never trusted: each token is drawn just as it would be without one. Only if it equals the
    draft's is the next row of logits valid, and drawn from in a further round.
    """
    outputs: list[Output] = []
    cursors: list[_Cursor] = []
    row = 0
    for work in batch:
        sequence, first_row = work.sequence, row
        row += work.num_logits
        if num_scored := min(sequence.num_unscored, work.num_logits):
            rows = logits[first_row : first_row + num_scored]
            if not _score_prompt(sequence, rows, work.logits_start):
                outputs.append(Output(sequence.id, [], failure=no_token_failure(rows)))
                continue
        if work.catches_up:
            output = start_output(sequence)
            outputs.append(output)
            if not output.finished:
                cursors.append(_Cursor(sequence, output, row - 1 - len(work.draft), work.draft))
    while cursors:
        rows = logits if len(cursors) == len(logits) else logits[[cursor.row for cursor in cursors]]
        _extend(cursors, rows, draw)
        cursors = [
            _Cursor(each.sequence, each.output, each.row + 1, each.draft[1:])
            for each in cursors
            if each.draft and is_open(each.output) and each.output.token_ids[-1] == each.draft[0]
        ]
    return outputs


def is_open(output: Output) -> bool:
    return not output.finished and output.failure is None


def _is_done(sequence: Sequence) -> bool:
    if len(sequence.token_ids) >= sequence.max_length:
        return True
    return sequence.rules is not None and sequence.rules.is_complete


def start_output(sequence: Sequence) -> Output:
    output = Output(sequence.id, [], logprobs=None if sequence.request.sampling.logprobs is None else [])
    if not sequence.has_output:
        sequence.has_output = True
        output.finished = _is_done(sequence)
        output.admission = sequence.admission
    return output


def _extend(cursors: list[_Cursor], logits: torch.Tensor, draw: Draw) -> None:
    """Draws one token for each cursor from its row of `logits`."""
    samplings = [cursor.sequence.request.sampling for cursor in cursors]
    logprobs: dict[int, torch.Tensor] = {}
    for row, (cursor, sampling) in enumerate(zip(cursors, samplings, strict=True)):
        if sampling.logprobs is not None and not sampling.has_processed_logprobs:
            logprobs[row] = logits[row].log_softmax(-1)
            if sampling.logprobs_after_rules:
                logprobs[row] = logits[row].copy_(logprobs[row])  # a view of what the rules edit
        if cursor.sequence.rules is not None:
            with failing(cursor.output):
                cursor.sequence.rules.apply(logits[row])

    token_ids = draw(logits, samplings, [cursor.sequence.num_generated for cursor in cursors])
    for row, (cursor, token_id) in enumerate(zip(cursors, token_ids, strict=True)):
        sequence, output = cursor.sequence, cursor.output
        if token_id == NO_TOKEN:
            output.failure = output.failure or no_token_failure(logits[row])
        if output.failure is not None:
            continue
        if samplings[row].has_processed_logprobs:
            logprobs[row] = process_logprobs(logits[row], samplings[row], token_id)
        if output.logprobs is not None:
            output.logprobs += look_up(logprobs[row][None], [token_id], samplings[row].logprobs or 0)
        accept(sequence, output, token_id)


def accept(sequence: Sequence, output: Output, token_id: int) -> None:
    sequence.token_ids.append(token_id)
    output.token_ids.append(token_id)
    if sequence.rules is not None:
        with failing(output):
            sequence.rules.advance(token_id)
    output.finished = token_id in sequence.request.ending_ids or _is_done(sequence)


@contextmanager
def failing(output: Output) -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        output.failure = error.failure


def _score_prompt(sequence: Sequence, logits: torch.Tensor, first_position: int) -> bool:
    """Scores the prompt tokens that these rows predict. False if the logits hold NaN."""
    assert sequence.prompt_logprobs is not None
    token_ids = sequence.token_ids[first_position + 1 : first_position + 1 + len(logits)]
    scores = look_up(logits.log_softmax(-1), token_ids, sequence.request.sampling.prompt_logprobs or 0)
    sequence.prompt_logprobs += scores
    return not any(math.isnan(score.value) for score in scores)
