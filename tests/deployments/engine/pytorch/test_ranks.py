"""A failure at start. `test_architectures.py` has ranks that all hear of one, under real MPI."""

from types import SimpleNamespace
from unittest import mock

import pytest

from stopline.deployments.engine.pytorch.runtime import ranks
from stopline.deployments.messages.errors import StartupError


def make_rank(monkeypatch, is_done, reasons):
    monkeypatch.setattr(ranks, "_FAILURE_WAIT_S", 0)
    rank = ranks.MpiRanks.__new__(ranks.MpiRanks)  # without starting MPI
    rank._comm = SimpleNamespace(Ibarrier=lambda: SimpleNamespace(Test=is_done), allgather=lambda _: reasons)
    return rank


def test_a_rank_that_fails_while_the_others_wait_in_a_sum_ends_the_job(monkeypatch):
    rank = make_rank(monkeypatch, lambda: False, [])
    with pytest.raises(ranks.RankFailure, match="no room") as caught, rank.failing_together():
        raise StartupError("no room")
    assert not isinstance(caught.value, StartupError)  # which callers take for every rank's, and go on


def test_a_rank_that_has_not_failed_waits_for_a_slow_one(monkeypatch):
    rank = make_rank(monkeypatch, mock.Mock(side_effect=[False] * 9 + [True]), [None, "no room"])
    with pytest.raises(StartupError, match="no room"), rank.failing_together():
        pass
