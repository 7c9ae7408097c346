"""Processes die or hang in mid-stream. The client sees a pause, or else an error that it raises."""

import signal

import openai
import pytest

from tests.support.processes import GroupProcesses, is_alive
from tests.support.reciter import EOS
from tests.support.waiting import wait_for

# Seeded draws, penalties, several choices and held-back text: all must carry over.
ASKED = {
    "model": "reciter",
    "prompt": "6",
    "max_tokens": 800,
    "n": 2,
    "temperature": 2,
    "logit_bias": {str(EOS): -100},
    "seed": 11,
    "frequency_penalty": 0.01,
    "stop": " tick tock never",
    "extra_body": {"ignore_eos": True},
}


@pytest.fixture(scope="module")
def fleet(cluster, reciter):
    return cluster.deploy(reciter, served_model_names="reciter", tensor_parallel_size=2, stall_timeout_s=4)


@pytest.fixture(scope="module")
def client(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="unused", max_retries=0, timeout=180) as client:
        yield client


@pytest.fixture(scope="module")
def undisturbed(client):
    return [(choice.text, choice.finish_reason) for choice in client.completions.create(**ASKED).choices]


def stream_through(client, disturb):
    texts, reasons = ["", ""], [None, None]
    for number, chunk in enumerate(client.completions.create(**ASKED, stream=True)):
        if number == 2:
            disturb()
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        reasons[choice.index] = choice.finish_reason
    return list(zip(texts, reasons, strict=True))


@pytest.mark.parametrize(
    ("victim", "blow"),
    [
        ("follower", signal.SIGKILL),
        ("rank 0", signal.SIGKILL),
        ("mpirun", signal.SIGKILL),
        ("replica", signal.SIGKILL),
        ("follower", signal.SIGSTOP),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_answer_outlives_its_engine_group(fleet, client, undisturbed, victim, blow):
    [replica] = fleet.replicas("Engine")
    group = GroupProcesses(replica)
    victims = {
        "follower": group.ranks[1],
        "rank 0": group.ranks[0],
        "mpirun": group.mpirun,
        "replica": replica,
    }

    assert stream_through(client, lambda: victims[victim].send_signal(blow)) == undisturbed

    [replacement] = fleet.replicas("Engine")
    assert replacement.pid != replica.pid
    assert group.is_gone()
    assert not is_alive(replica)


def test_a_request_waits_for_a_new_preprocessor(fleet, client, undisturbed):
    [preprocessor] = fleet.replicas("Preprocessor")
    preprocessor.kill()
    assert stream_through(client, lambda: None) == undisturbed


def test_a_stream_whose_postprocessor_dies_ends_in_an_error(fleet, client, undisturbed):
    [postprocessor] = fleet.replicas("Postprocessor")
    with pytest.raises(openai.APIError, match="Postprocessor replica died"):
        stream_through(client, postprocessor.kill)
    wait_for(lambda: fleet.replicas("Postprocessor"), what="a new postprocessor")
    assert stream_through(client, lambda: None) == undisturbed
