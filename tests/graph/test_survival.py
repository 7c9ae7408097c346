"""Processes die or hang in mid-stream. The client sees a pause, and then the very same answer."""

import signal

import pytest

from tests.support.checkpoints import retrain
from tests.support.survival import Witness
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def witness(cluster, babbler, tmp_path_factory):
    """On weights that both ranks took in place, and that each later group must load to answer alike."""
    checkpoint = str(retrain(babbler, tmp_path_factory.mktemp("checkpoint"), 1))
    settings = {"tensor_parallel_size": 2, "stall_timeout_s": 4, "weights_root": checkpoint}
    cluster.deploy(babbler, served_model_names="babbler", **settings)
    before = Witness(cluster, "Engine")
    cluster.http.post("/sleep").raise_for_status()
    cluster.http.post("/update_weights_from_disk", json={"model_path": checkpoint}).raise_for_status()
    cluster.http.post("/wake_up").raise_for_status()
    witness = Witness(cluster, "Engine")
    assert witness.undisturbed != before.undisturbed
    return witness


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_the_answer_outlives_a_rank(witness, blow):
    """`test_fleet.py` kills the replica itself."""
    witness.see_engine_replaced("follower", blow)


def test_the_answer_outlives_both_text_stages(cluster, witness):
    [preprocessor], [postprocessor] = cluster.replicas("Preprocessor"), cluster.replicas("Postprocessor")
    resumes = cluster.total("stopline_resumed_requests_total")
    preprocessor.kill()
    assert witness.stream_through(postprocessor.kill) == witness.undisturbed
    assert cluster.replicas("Postprocessor") != [postprocessor]
    wait_for(lambda: cluster.total("stopline_resumed_requests_total") > resumes, 30, "the resume's count")
