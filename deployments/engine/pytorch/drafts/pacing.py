"""Learns what steps cost and how often drafts are right, to say how far drafting pays. Handles no tensors."""

import math
from typing import NamedTuple

_NUM_GRADES = 8  # of the draft model's confidence
_FIRST_ACCEPTANCE = 0.7
_FIRST_RIDGE_ROWS = 4  # at which arithmetic takes as long as reading the weights, on a usual CPU
_LEAST_SPEEDUP = 1.1  # less is within the estimates' error
_TIME_WEIGHT = 0.2  # of the newest step in the estimates
_ACCEPTANCE_WEIGHT = 0.03
# How far each step without drafts moves the estimates towards trying again.
# The text changes sooner than the machine does.
_ACCEPTANCE_DOUBT, _TIME_DOUBT = 0.004, 0.0005


class StepTime:
    """A rounded roofline: a floor for reading the weights, and then a time for each row."""

    def __init__(self) -> None:
        self.floor_s = 0.0
        self.row_s = 0.0

    def __call__(self, num_rows: int) -> float:
        return math.hypot(self.floor_s, self.row_s * num_rows)

    def observe(self, num_rows: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        if not self.floor_s:
            self.row_s = seconds / math.hypot(_FIRST_RIDGE_ROWS, num_rows)
            self.floor_s = _FIRST_RIDGE_ROWS * self.row_s
        # Each term takes its share of the surprise, of which one stalled step can bring only so much.
        surprise = min(seconds / self(num_rows), 1.5)
        share = (self.floor_s / self(num_rows)) ** 2
        self.floor_s *= surprise ** (_TIME_WEIGHT * share)
        self.row_s *= surprise ** (_TIME_WEIGHT * (1 - share))


class DraftPlan(NamedTuple):
    rate: float  # tokens a second with drafts, which is the price of time
    saving_s: float  # on each token of one sequence


class Pacer:
    def __init__(self, max_tokens: int) -> None:
        self.target_time = StepTime()
        self.draft_time = StepTime()
        self._max_tokens = max_tokens
        self._acceptance = _FIRST_ACCEPTANCE  # of a draft's first token
        self._by_grade = [(grade + 1) / (_NUM_GRADES + 0.5) for grade in range(_NUM_GRADES)]

    def plan(self, batch_size: int) -> DraftPlan | None:
        """For a step in which so many sequences decode. None if drafts would not make them faster."""
        plain_s = best_s = self.target_time(batch_size)
        num_tokens = 1.0
        for length in range(1, self._max_tokens + 1):
            num_tokens += self._acceptance**length
            step_s = self.target_time(batch_size * (1 + length)) + length * self.draft_time(batch_size)
            best_s = min(best_s, step_s / num_tokens)
        if best_s * _LEAST_SPEEDUP < plain_s:
            return DraftPlan(batch_size / best_s, (plain_s - best_s) / batch_size)
        self._acceptance += _ACCEPTANCE_DOUBT * max(0, _FIRST_ACCEPTANCE - self._acceptance)
        self.draft_time.floor_s *= 1 - _TIME_DOUBT
        self.draft_time.row_s *= 1 - _TIME_DOUBT
        return None

    def chance(self, confidence: float) -> float:
        """That a token is accepted if those before it are, given the draft model's probability for it."""
        return self._by_grade[_grade(confidence)]

    def is_worth_checking(self, plan: DraftPlan, chance: float, num_rows: int) -> bool:
        """Whether a token with this chance should join a step that has so many rows."""
        return chance > self._price_row(plan, num_rows)

    def is_worth_drafting(self, plan: DraftPlan, chances: list[float], num_rows: int) -> bool:
        """Whether to lengthen drafts that each have this chance of being right so far."""
        gain = sum(max(0, each * self._acceptance - self._price_row(plan, num_rows)) for each in chances)
        return gain > plan.rate * self.draft_time(len(chances))

    def observe(self, confidence: float, is_first: bool, was_right: bool) -> None:
        grade = _grade(confidence)
        self._by_grade[grade] += _ACCEPTANCE_WEIGHT * (was_right - self._by_grade[grade])
        if is_first:
            self._acceptance += _ACCEPTANCE_WEIGHT * (was_right - self._acceptance)

    def _price_row(self, plan: DraftPlan, num_rows: int) -> float:
        return plan.rate * (self.target_time(num_rows + 1) - self.target_time(num_rows))


def _grade(confidence: float) -> int:
    return min(int(confidence * _NUM_GRADES), _NUM_GRADES - 1) if confidence > 0 else 0  # or NaN
