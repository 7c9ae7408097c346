"""Processes die or hang in mid-stream. The client sees a pause, and then the very same answer."""

import signal

import pytest

from tests.support.survival import Witness
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def witness(cluster, babbler):
    cluster.deploy(babbler, served_model_names="babbler", tensor_parallel_size=2, stall_timeout_s=4)
    return Witness(cluster, "Engine")


@pytest.mark.parametrize(
    ("victim", "blow"),
    [("follower", signal.SIGKILL), ("replica", signal.SIGKILL), ("follower", signal.SIGSTOP)],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_answer_outlives_its_engine_group(witness, victim, blow):
    witness.see_engine_replaced(victim, blow)


def test_the_answer_outlives_both_text_stages(cluster, witness):
    [preprocessor], [postprocessor] = cluster.replicas("Preprocessor"), cluster.replicas("Postprocessor")
    resumes = cluster.total("stopline_resumed_requests_total")
    preprocessor.kill()
    assert witness.stream_through(postprocessor.kill) == witness.undisturbed
    assert cluster.replicas("Postprocessor") != [postprocessor]
    wait_for(lambda: cluster.total("stopline_resumed_requests_total") > resumes, 30, "the resume's count")
