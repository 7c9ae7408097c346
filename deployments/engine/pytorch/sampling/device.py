"""Samples a whole batch on the device, with one copy there and one back, whatever the requests ask for."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.engine.logits.rules import ALL_MASKED, NOT_FINITE
from stopline.deployments.engine.logits.scores import pack_distributions, process_batch
from stopline.deployments.engine.pytorch.kernels.cuda import sampling as kernels
from stopline.deployments.engine.pytorch.runtime.transfer import Download, TransferBuffer
from stopline.deployments.engine.pytorch.sampling.host import accept, failing, is_open, start_output
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.messages import Logprob, Output, Sampling

_UNSCORED = Logprob(math.nan, [])
_PROCESSED_AT_ONCE = 16  # rows, since a cut sorts them, which takes many times their memory


@dataclass
class _Order:
    """What the device is to do with a step's logits."""

    rows: list[int] = field(default_factory=list)  # to draw from, with the next two
    samplings: list[Sampling] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    edits: dict[int, Edits] = field(default_factory=dict)  # by row
    scored: list[tuple[int, int]] = field(default_factory=list)  # a row, and a token id or a placeholder
    rescored: list[int] = field(default_factory=list)  # those of `scored` whose logprobs the rules edit
    processed: dict[int, Sampling] = field(default_factory=dict)  # those scored as they were drawn
    num_top: int = 0

    def score(self, row: int, token_id: int, num_top: int) -> None:
        self.scored.append((row, token_id))
        self.num_top = max(self.num_top, num_top)


@dataclass(slots=True)
class _Share:
    """Where a sequence's results are."""

    sequence: Sequence
    output: Output | None  # none in the middle of a prompt
    prompt_scores: range
    first_draw: int
    num_draws: int = 0
    draft: list[int] = field(default_factory=list)


class DeviceSampler:
    """Until a draw has been read, its sequence holds a placeholder: `~i` stands for the step's draw `i`."""

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self._buffer = TransferBuffer(device)
        self._drawn = torch.zeros(max_rows + 1, dtype=torch.int32, device=device)  # the last stays zero

    @staticmethod
    def split(token_ids: np.ndarray) -> list[np.ndarray]:
        """Ids with zero for each placeholder, and the index that `look_up` takes."""
        return [np.maximum(token_ids, 0), np.where(token_ids < 0, ~token_ids, -1)]

    def look_up(self, index: Tensor) -> Tensor:
        """What to add to the ids. A draw that failed gives zero, so that the wasted step is harmless."""
        return self._drawn[index].clamp_min_(0)

    def launch(self, batch: list[Work], logits: Tensor, ended: Container[int] = ()) -> "Draws":
        """Queues the sampling of all but the `ended` sequences. Overwrites the logits."""
        order, shares, row = _Order(), {}, 0
        for work in batch:
            if work.sequence.id not in ended:
                shares[work.sequence.id] = _add_work(order, work, row)
            row += work.num_logits
        order.num_top = min(order.num_top, logits.shape[1])
        return Draws(shares, order, Download(self._run(order, logits)))

    def rehearse(self, logits: Tensor, num_top: int) -> None:
        """Takes as much memory as any batch with these logits could."""
        rows = list(range(len(logits)))
        order = _Order([0], [Sampling()], [0], {0: Edits(logits.shape[1])}, [(row, 0) for row in rows], rows)
        order.processed = dict.fromkeys(rows[:_PROCESSED_AT_ONCE], Sampling())
        order.num_top = min(num_top, logits.shape[1])
        self._run(order, logits)
        self._drawn.zero_()  # the ranks sum their draws, and all but rank 0 must have none

    def _run(self, order: _Order, logits: Tensor) -> Tensor:
        """The drawn ids, the scored tokens' logprobs and ranks, the top logprobs and ids, as 32-bit words."""
        results = [self._drawn[: len(order.rows)]]
        if not order.rows and not order.scored:
            return results[0]
        logits = logits.contiguous()
        rows, token_ids = np.array(order.scored, np.int64).reshape(-1, 2).T
        scoring = [rows, *self.split(token_ids), np.array(order.rescored, np.int64)] if order.scored else []
        editing = kernels.pack_edits(order.edits) if order.edits else []
        drawing = kernels.pack_draws(order.rows, order.samplings, order.positions, logits.shape[1])
        processing = []
        if order.processed:
            table = pack_distributions(list(order.processed.values()), logits.shape[1])
            processing = [np.array(list(order.processed), np.int64), table]
        to_score, to_edit, to_draw, to_process = self._buffer.upload(scoring, editing, drawing, processing)

        if order.scored:
            scored_rows, given, index, rescored = to_score
            logprobs = logits[scored_rows].log_softmax(-1)
        if order.rescored:
            logits.index_copy_(0, scored_rows[rescored], logprobs[rescored])
        if order.edits:
            kernels.edit(logits, to_edit)
        if order.rescored:
            logprobs.index_copy_(0, rescored, logits[scored_rows[rescored]])
        if order.rows:
            kernels.draw(logits, to_draw, self._drawn)
        if order.processed:
            for places, table in zip(*(each.split(_PROCESSED_AT_ONCE) for each in to_process), strict=True):
                drawn_ids = self.look_up(index[places]).long()
                logprobs.index_copy_(0, places, process_batch(logits[scored_rows[places]], table, drawn_ids))
        if order.scored:
            chosen = logprobs.gather(1, (given + self.look_up(index))[:, None])
            top = logprobs.topk(order.num_top)
            ranks = logprobs.ge_(chosen).sum(1).int()  # in place: a sum of booleans would take a copy
            results += [chosen.view(torch.int32), ranks, top.values.view(torch.int32), top.indices.int()]
        return torch.cat([result.flatten() for result in results])


def _add_work(order: _Order, work: Work, first_row: int) -> _Share:
    sequence, first_score = work.sequence, len(order.scored)
    sampling = sequence.request.sampling
    if num_scored := min(sequence.num_unscored, work.num_logits):
        assert sequence.prompt_logprobs is not None
        targets = sequence.token_ids[work.logits_start + 1 : work.logits_start + 1 + num_scored]
        for row, token_id in enumerate(targets, first_row):
            order.score(row, token_id, sampling.prompt_logprobs or 0)
        sequence.prompt_logprobs += [_UNSCORED] * num_scored
    output = start_output(sequence) if work.catches_up else None
    share = _Share(sequence, output, range(first_score, len(order.scored)), len(order.rows))
    if output is None or output.finished:
        return share

    row = first_row + work.num_logits - 1 - len(work.draft)
    if sequence.rules is None:
        share.draft = work.draft  # rules cannot be wound back, so they cannot judge tokens after a guess
    else:
        with failing(output):
            order.edits[row] = sequence.rules.describe()
        if output.failure:
            return share
    share.num_draws = 1 + len(share.draft)
    for ahead in range(share.num_draws):
        if sampling.logprobs is not None:
            if sampling.logprobs_after_rules:
                order.rescored.append(len(order.scored))
            elif sampling.has_processed_logprobs:
                order.processed[len(order.scored)] = sampling
            order.score(row + ahead, ~len(order.rows), sampling.logprobs)
        order.rows.append(row + ahead)
        order.samplings.append(sampling)
        order.positions.append(sequence.num_generated + ahead)
    sequence.token_ids.append(~share.first_draw)
    return share


class Draws:
    """A step's results, on their way to the host."""

    def __init__(self, shares: dict[int, _Share], order: _Order, download: Download) -> None:
        self._shares = shares
        self._sizes = len(order.rows), len(order.scored), order.num_top
        self._download = download

    @property
    def last_ids(self) -> list[int]:
        """The sequences that end here, whatever is drawn."""
        return [
            sequence_id
            for sequence_id, share in self._shares.items()
            if share.output is not None
            and (not is_open(share.output) or len(share.sequence.token_ids) >= share.sequence.max_length)
        ]

    def forget(self, sequence_id: int) -> None:
        self._shares.pop(sequence_id, None)

    def collect(self) -> list[Output]:
        """Waits for the draws, and puts them in place of the placeholders."""
        results = _Results(self._download.wait(), *self._sizes)
        outputs = (_settle(share, results) for share in self._shares.values())
        return [output for output in outputs if output is not None]


class _Results:
    def __init__(self, words: np.ndarray, num_draws: int, num_scored: int, num_top: int) -> None:
        sizes = [num_draws, num_scored, num_scored, num_scored * num_top]
        drawn, chosen, ranks, values, ids = np.split(words, np.cumsum(sizes))
        self.token_ids: list[int] = drawn.tolist()
        self._chosen = chosen.view(np.float32).tolist()
        self._ranks = ranks.tolist()
        self._values = values.view(np.float32).reshape(num_scored, num_top)
        self._ids = ids.reshape(num_scored, num_top)

    def logprob(self, index: int, num_top: int | None) -> Logprob:
        ids, values = (each[index, : num_top or 0].tolist() for each in (self._ids, self._values))
        top = [pair for pair in zip(ids, values, strict=True) if pair[1] > -math.inf]
        return Logprob(self._chosen[index], top, self._ranks[index])


def _settle(share: _Share, results: _Results) -> Output | None:
    """Replaces the sequence's placeholders. A row after a guess counts only if that was drawn."""
    sequence, output = share.sequence, share.output
    sampling = sequence.request.sampling
    if share.prompt_scores:
        assert sequence.prompt_logprobs is not None
        scores = [results.logprob(index, sampling.prompt_logprobs) for index in share.prompt_scores]
        sequence.prompt_logprobs[-len(scores) :] = scores
        if any(math.isnan(score.value) for score in scores):
            return Output(sequence.id, [], failure=NOT_FINITE)
    if output is None or not share.num_draws:
        return output
    sequence.token_ids.pop()
    for ahead, guess in enumerate([*share.draft, None]):
        token_id = results.token_ids[share.first_draw + ahead]
        if token_id < 0:
            output.failure = ALL_MASKED if token_id == kernels.MASKED_ROW else NOT_FINITE
            break
        if output.logprobs is not None:
            output.logprobs.append(results.logprob(share.prompt_scores.stop + ahead, sampling.logprobs))
        accept(sequence, output, token_id)
        if token_id != guess or not is_open(output):
            break
    return output
