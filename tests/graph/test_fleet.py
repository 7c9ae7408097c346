"""Several models behind one colocated ingress: each scales, fails and is redeployed by itself."""

import itertools
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import ray

from stopline.app.graph import scaling
from tests.support.cluster import ADMIN_KEY, DEFAULTS, bearer
from tests.support.processes import GroupProcesses, suspended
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
KEYS = f"""
admin: {{key: {ADMIN_KEY}, admin: true}}
small: {{key: sk-small, max_concurrent_requests: 1}}
"""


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
def changes(models):
    """For the one redeploy: another model in the corrupt one's place, and a second ingress replica."""
    kept = [each for each in models if each["served_model_names"] != "corrupt"]
    return {"models": [*kept, "/not/there/either"], "min_stage_replicas": 2}


@pytest.fixture(scope="module")
def fleet(cluster, models, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(KEYS)
    engine_options = scaling.engine_options

    def hearing_of_load_sooner(settings):
        options = engine_options(settings)
        options["autoscaling_config"] |= {"look_back_period_s": 2, "metrics_interval_s": 0.5}
        return options

    with mock.patch.object(scaling, "engine_options", hearing_of_load_sooner):
        yield cluster.deploy(
            models=models, placement="colocated", threads_per_rank=1, api_keys_file=str(keys)
        )


def ask(fleet, model, prompt, max_tokens, key=ADMIN_KEY):
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    return fleet.http.post("/v1/completions", json=body, headers=bearer(key))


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
            # This keeps the requests open, and leaves the cores to the group that is starting.
            with suspended(GroupProcesses(first).ranks[0]):
                wait_for(lambda: len(fleet.replicas("Engine_reciter")) == 2, what="the second group")
            wait_for(lambda: count_groups_that_served() == 2, 150, "two groups at work")
            groups = [GroupProcesses(replica) for replica in fleet.replicas("Engine_reciter")]
        finally:
            enough.set()
        assert list(answers) == [{" tick tock" * 200}] * 6

    wait_for(lambda: fleet.count_replicas("Engine_reciter") == 0, what="no groups")
    wait_for(lambda: all(group.is_gone() for group in groups), 10, "the ranks to go")
    assert fleet.count_replicas("Engine_babbler") == 1
    assert fleet.total("stopline_group_restarts_total", model="reciter") == 0


def test_status_lists_the_groups_and_apply_changes_a_limit_in_place(fleet, models):
    def read_status():
        return {each["name"]: each for each in fleet.http.get("/admin/status").json()["models"]}

    def ask_for_three():
        return fleet.http.post(
            "/v1/completions", json={"model": "babbler", "prompt": "1", "n": 3, "max_tokens": 1}
        )

    before = read_status()
    assert [each["state"] for each in before.values()] == ["serving", "idle", "failed", "failed"]
    assert "q_proj" in before["corrupt"]["reason"] and ask_for_three().is_success
    settings = {**DEFAULTS, "threads_per_rank": 1, "models": [models[0] | {"max_n": 2}, *models[1:2]]}
    change = fleet.http.post("/admin/apply", json={"settings": settings}).raise_for_status().json()
    assert [each["action"] for each in change["changes"]] == ["live", "remove", "remove"]
    wait_for(
        lambda: fleet.http.get(f"/admin/changes/{change['id']}").json()["state"] == "done", 60, "its end"
    )
    after = read_status()
    assert list(after) == ["babbler", "reciter"] and fleet.count_replicas("Engine_corrupt") == 0
    assert after["babbler"]["groups"][-1]["id"] == before["babbler"]["groups"][-1]["id"]
    assert "max_n" in ask_for_three().text


def test_a_redeploy_that_changes_another_entry_lets_a_stream_run_on(fleet, changes):
    [old_engine] = fleet.replicas("Engine_babbler")
    group = GroupProcesses(old_engine)
    witness = Witness(fleet, "Engine_babbler")

    with ThreadPoolExecutor(1) as background:

        def redeploy_around_it():
            with suspended(group.ranks[0]):  # holds the stream open until the redeploy has reached it
                redeploys.append(background.submit(fleet.redeploy, **changes))
                wait_for(lambda: old_engine not in fleet.replicas("Engine_babbler"), what="its retirement")
                time.sleep(1)  # two rounds of its wait for open requests

        redeploys = []
        assert witness.stream_through(redeploy_around_it) == witness.undisturbed
        redeploys[0].result()
    wait_for(group.is_gone, 30, "the old group to go")
    assert witness.stream_through(lambda: None) == witness.undisturbed
    assert ask(fleet, "/not/there/either", "1", 1).status_code == 503
    wait_for(
        lambda: "manager of" not in str(ray.util.list_named_actors(True)), 30, "the old graph's manager to go"
    )


def test_a_tenants_limit_holds_over_two_ingress_replicas(fleet, changes):
    fleet.redeploy(**changes)
    wait_for(lambda: len(fleet.replicas("Ingress")) == 2, what="two ingress replicas")
    [engine] = fleet.replicas("Engine_babbler")

    def is_refused_by_the_other():
        refusal = ask(fleet, "babbler", "1", 1, "sk-small")
        assert refusal.status_code == 429
        assert "max_concurrent_requests" in refusal.text
        return len(find_replicas("requests") | find_replicas("refusals")) == 2

    def find_replicas(outcome):
        samples = fleet.samples(f"stopline_tenant_{outcome}_total", tenant="small")
        return {each.labels["replica"] for each in samples}

    with ThreadPoolExecutor(1) as background, suspended(GroupProcesses(engine).ranks[0]):
        held = background.submit(ask, fleet, "babbler", "1", 1, "sk-small")
        wait_for(lambda: find_replicas("requests"), 30, "the first request to be let in")
        wait_for(is_refused_by_the_other, 30, "a refusal by the other replica")
    assert held.result().is_success
    wait_for(lambda: ask(fleet, "babbler", "1", 1, "sk-small").is_success, 30, "its slot to be free")
