"""The engine grows and shrinks with its load, and no request notices."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import GroupProcesses
from tests.support.waiting import wait_for

QUICK_TO_SCALE = {
    "min_replicas": 0,
    "max_replicas": 2,
    "max_batch_size": 2,
    "target_requests": 2,
    "upscale_delay_s": 1,
    "downscale_delay_s": 3,
    "threads_per_rank": 1,
}


def complete(server, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    reply = server.http.post("/v1/completions", json=body)
    return reply.raise_for_status().json()["choices"][0]["text"]


def test_load_takes_the_engine_from_zero_to_two_groups_and_back(cluster, reciter):
    server = cluster.deploy(reciter, **QUICK_TO_SCALE)
    for _ in range(15):
        assert server.http.get("/v2/health/ready").is_success
        time.sleep(0.2)
    assert server.count_replicas("Engine") == 0, "health checks wake nothing"

    enough = threading.Event()

    def keep_asking(client):
        prompt = f"{client} " * 50 + "6"  # long enough to be routed by prefix
        return {
            complete(server, prompt, 1500)  # long, so that a client is nearly always in the engine
            for _ in itertools.takewhile(lambda _: not enough.is_set(), range(999))
        }

    with ThreadPoolExecutor(6) as clients:
        answers = clients.map(keep_asking, range(6))
        try:
            wait_for(lambda: len(server.replicas("Engine")) == 2, 150, "two groups")
            groups = [GroupProcesses(replica) for replica in server.replicas("Engine")]
            time.sleep(1)
        finally:
            enough.set()
        assert list(answers) == [{" tick tock" * 750}] * 6

    wait_for(lambda: server.count_replicas("Engine") == 0, what="no groups")
    wait_for(lambda: all(group.is_gone() for group in groups), 10, "the ranks to go")
    assert server.http.get("/v2/health/ready").is_success


def test_a_redeploy_drains_open_streams(server):
    [old_engine] = server.replicas("Engine")
    group = GroupProcesses(old_engine)
    body = {"prompt": "6", "max_tokens": 4000, "temperature": 0}
    chunks = server.handle.options(stream=True).stream.remote(body)
    text = next(chunks)["text"]
    group.ranks[0].suspend()  # holds the stream open for as long as the redeploy takes to reach it

    with ThreadPoolExecutor(1) as background:
        redeploying = background.submit(server.redeploy)
        try:
            wait_for(lambda: old_engine not in server.replicas("Engine"), what="the old group to be retired")
            time.sleep(2)
        finally:
            group.ranks[0].resume()
        assert text + "".join(chunk["text"] for chunk in chunks) == " tick tock" * 2000
        redeploying.result()
    wait_for(group.is_gone, 30, "the old group to go")
    assert complete(server, "3", 9) == " Well hello, yes please"
