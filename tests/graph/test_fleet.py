"""Several models behind one colocated ingress: each scales, fails and is redeployed by itself."""

import itertools
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from stopline.app.graph import scaling
from tests.support.processes import GroupProcesses
from tests.support.survival import Witness
from tests.support.waiting import wait_for

QUICK_TO_SCALE = {
    "min_replicas": 0,
    "max_replicas": 2,
    "max_batch_size": 2,
    "target_requests": 2,
    "upscale_delay_s": 1,
    "downscale_delay_s": 3,
}


@pytest.fixture(scope="module")
def models(babbler, reciter, tmp_path_factory):
    corrupt = shutil.copytree(reciter, tmp_path_factory.mktemp("corrupt") / "model")
    weights = corrupt / "model.safetensors"  # spoilt so that only an engine finds out
    weights.write_bytes(weights.read_bytes().replace(b"q_proj", b"x_proj"))
    return [
        {"model": str(babbler), "served_model_names": "babbler"},
        {"model": str(reciter), "served_model_names": "reciter", **QUICK_TO_SCALE},
        {"model": str(corrupt), "served_model_names": "corrupt"},
        {"model": "/no/such/folder", "served_model_names": "missing"},
    ]


@pytest.fixture(scope="module")
def fleet(cluster, models):
    engine_options = scaling.engine_options

    def hearing_of_load_sooner(settings):
        options = engine_options(settings)
        options["autoscaling_config"] |= {"look_back_period_s": 2, "metrics_interval_s": 0.5}
        return options

    with mock.patch.object(scaling, "engine_options", hearing_of_load_sooner):
        yield cluster.deploy(models=models, placement="colocated", threads_per_rank=1)


def ask(fleet, model, prompt, max_tokens):
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    return fleet.http.post("/v1/completions", json=body)


def test_a_model_that_fails_to_load_is_refused_with_its_reason(fleet):
    corrupt, missing = (ask(fleet, name, "1", 1) for name in ("corrupt", "missing"))
    assert (corrupt.status_code, missing.status_code) == (503, 503)
    assert "'corrupt' failed to load" in corrupt.text
    assert "is not a folder" in missing.text
    readiness = [fleet.http.get(f"/v2/models/{name}/ready").is_success for name in ("babbler", "corrupt")]
    assert readiness == [True, False]


def test_the_answer_outlives_its_engine_group(fleet):
    Witness(fleet, "Engine_babbler").see_engine_replaced("replica", signal.SIGKILL)
    wait_for(lambda: fleet.total("stopline_group_restarts_total", model="babbler") == 1, 30, "its count")


def test_load_takes_one_model_from_zero_to_two_groups_and_back(fleet):
    for _ in range(10):
        assert fleet.http.get("/v2/models/reciter/ready").is_success
        time.sleep(0.1)
    assert fleet.count_replicas("Engine_reciter") == 0, "health checks wake nothing"
    enough = threading.Event()

    def keep_asking(client):
        prompt = f"{client} " * 50 + "6"  # long enough to be routed by prefix
        return {
            ask(fleet, "reciter", prompt, 400).raise_for_status().json()["choices"][0]["text"]
            for _ in itertools.takewhile(lambda _: not enough.is_set(), range(9999))
        }

    def count_groups_that_served():
        steps = fleet.samples("stopline_time_between_tokens_seconds_count", model="reciter")
        return sum(sample.value > 0 for sample in steps)

    with ThreadPoolExecutor(6) as clients:
        answers = clients.map(keep_asking, range(6))
        try:
            first = wait_for(lambda: fleet.replicas("Engine_reciter"), what="the first group")[0]
            rank = GroupProcesses(first).ranks[0]
            rank.suspend()  # keeps the requests open, and leaves the cores to the group that is starting
            try:
                wait_for(lambda: len(fleet.replicas("Engine_reciter")) == 2, what="the second group")
            finally:
                rank.resume()
            wait_for(lambda: time.sleep(1) or count_groups_that_served() == 2, 150, "two groups at work")
            groups = [GroupProcesses(replica) for replica in fleet.replicas("Engine_reciter")]
        finally:
            enough.set()
        assert list(answers) == [{" tick tock" * 200}] * 6

    wait_for(lambda: fleet.count_replicas("Engine_reciter") == 0, what="no groups")
    wait_for(lambda: all(group.is_gone() for group in groups), 10, "the ranks to go")
    assert fleet.count_replicas("Engine_babbler") == 1
    assert fleet.total("stopline_group_restarts_total", model="reciter") == 0


def test_a_redeploy_that_changes_another_entry_lets_a_stream_run_on(fleet, models):
    [old_engine] = fleet.replicas("Engine_babbler")
    group = GroupProcesses(old_engine)
    witness = Witness(fleet, "Engine_babbler")

    with ThreadPoolExecutor(1) as background:

        def redeploy_around_it():
            group.ranks[0].suspend()  # holds the stream open for as long as the redeploy takes to reach it
            try:
                redeploys.append(background.submit(fleet.redeploy, models=[*models, "/not/there/either"]))
                wait_for(lambda: old_engine not in fleet.replicas("Engine_babbler"), what="its retirement")
                time.sleep(1)
            finally:
                group.ranks[0].resume()

        redeploys = []
        assert witness.stream_through(redeploy_around_it) == witness.undisturbed
        redeploys[0].result()
    wait_for(group.is_gone, 30, "the old group to go")
    assert witness.stream_through(lambda: None) == witness.undisturbed
    assert ask(fleet, "/not/there/either", "1", 1).status_code == 503
