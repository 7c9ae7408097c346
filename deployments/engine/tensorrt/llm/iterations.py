"""Turns the library's iteration statistics into timings for the step model."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from stopline.deployments.messages.reports import StepLoad, Timing


class Iterations:
    def __init__(self, is_overlapped: bool, num_caches: int) -> None:
        self._is_overlapped = is_overlapped
        self._num_caches = num_caches  # under attention DP, rank 0's batch stands for each rank's
        self._unpaired: tuple[int, StepLoad] | None = None
        self._prompt_length = self._answer_length = 0.0

    def read(self, rows: Iterable[dict[str, Any]], prompts: list[int], answers: list[int]) -> list[Timing]:
        """1.2 does not count context, so give the lengths of the sequences before and after a first token."""
        self._prompt_length = fmean(prompts) if prompts else self._prompt_length
        self._answer_length = fmean(answers) if answers else self._answer_length
        timings = []
        for row in rows:
            if row.get("attentionDpRank"):
                continue
            load, seconds = self._count_load(row["inflightBatchingStats"]), row["iterLatencyMS"] / 1000
            earlier, self._unpaired = self._unpaired, None
            was_idle = row["numNewActiveRequests"] >= row["numActiveRequests"] > 0
            if not self._is_overlapped or was_idle:
                timings.append(Timing(load, seconds))
            elif earlier and earlier[0] == row["iter"] - 1:
                # A step is queued while the one before it runs, so its latency covers both.
                timings.append(Timing(StepLoad(*map(sum, zip(earlier[1], load, strict=True))), seconds, 2))
            else:
                self._unpaired = row["iter"], load
        return timings

    def _count_load(self, batch: dict[str, Any]) -> StepLoad:
        tokens, sequences = batch["numCtxTokens"], batch["numGenRequests"]
        num_prompts = max(1, batch["numContextRequests"])
        chunk = tokens / num_prompts
        before = max(0, self._prompt_length - chunk) / 2
        if "numCtxKvTokens" in batch:
            before = batch["numCtxKvTokens"] / num_prompts
        context = batch.get("numGenKvTokens", sequences * self._answer_length)
        counts = tokens, tokens * (before + (chunk + 1) / 2), sequences, context
        return StepLoad(*(round(each * self._num_caches) for each in counts))
