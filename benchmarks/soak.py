"""Mixed requests with hang-ups, while engine processes are killed. Exits 1 if anything is off."""

import argparse
import asyncio
import collections
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

from benchmarks.load import Body, open_session, stream
from benchmarks.servers import read_metrics
from stopline.app.cli.local_ray import LOCAL_ENVIRONMENT
from tests.support.cluster import Cluster, running_cluster
from tests.support.processes import GroupProcesses
from tests.support.reciter import EOS, write_reciter

STAGES = ("Ingress", "Preprocessor", "Postprocessor")
MAX_MEMORY_GROWTH = 1.10  # from a fifth of the way through, when the caches are warm, to the end

_SAMPLED = {"temperature": 2, "logit_bias": {str(EOS): -100}, "max_tokens": 60}
BODIES: list[Body] = [
    {"temperature": 0, **body}
    for body in (
        {"prompt": "1"},
        {"prompt": "1", "stop": "branch"},
        {"prompt": "5", "stop": "🐈"},
        {"prompt": "a shared start " * 20 + "6", "max_tokens": 120},
        {"prompt": "6", "stop_criteria": [{"type": "repetition", "repeats": 20}]},
        {"prompt": "8", "stop_criteria": [{"type": "json"}]},
        {"prompt": "3", "stop_regex": [r"y\w{2}"]},
        {"prompt": "1", "bad_words": ["two"]},
        {"prompt": "6", "seed": 1, "guided_regex": "[a-z]{30}", "temperature": 1},
        *({"prompt": "6", "seed": seed, **_SAMPLED} for seed in range(3)),
    )
]


async def ask_whole(session: aiohttp.ClientSession, url: str, body: Body) -> tuple[str, str | None]:
    async with session.post(url, json=body) as response:
        response.raise_for_status()
        [choice] = (await response.json())["choices"]
    return choice["text"], choice["finish_reason"]


async def try_one(session: aiohttp.ClientSession, url: str, body: Body, expected: tuple, manner: str) -> str:
    if manner == "whole":
        is_right = await ask_whole(session, url, body) == expected
    elif manner == "stream":
        reply = await stream(session, url, body)
        is_right = (reply.text, reply.finish_reason) == expected
    elif manner == "leave a stream":
        is_right = expected[0].startswith((await stream(session, url, body, leave_after=2)).text)
    else:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(ask_whole(session, url, {"prompt": "6"}), random.uniform(0.001, 0.3))
        is_right = True
    return manner if is_right else "WRONG"


async def keep_killing(cluster: Cluster, period_s: float, tally: collections.Counter[str]) -> None:
    for victim in itertools.cycle(("follower", "replica", "rank 0", "mpirun")):
        await asyncio.sleep(period_s)
        for replica in (await asyncio.to_thread(cluster.replicas, "Engine"))[:1]:
            group = GroupProcesses(replica)
            {"follower": group.ranks[1], "rank 0": group.ranks[0], "mpirun": group.mpirun}.get(
                victim, replica
            ).kill()
            tally["kills"] += 1


async def soak(cluster: Cluster, num_requests: int, num_clients: int, kill_every_s: float) -> bool:
    url = f"{cluster.url}/v1/completions"
    stages: list[psutil.Process] = [cluster.replicas(stage)[0] for stage in STAGES]
    tally: collections.Counter[str] = collections.Counter()
    memory: list[list[int]] = []
    numbers, chance = iter(range(num_requests)), random.Random(0)

    async def client() -> None:
        for number in numbers:
            if number == num_requests // 5:
                memory.append([stage.memory_info().rss for stage in stages])
            case = chance.randrange(len(BODIES))
            [manner] = chance.choices(["whole", "stream", "leave a stream", "leave early"], [4, 4, 1, 1])
            try:
                tally[await try_one(session, url, BODIES[case], expected[case], manner)] += 1
            except aiohttp.ClientError as error:
                print(f"error: {error}")
                tally["errors"] += 1

    async with open_session() as session:
        expected = [await ask_whole(session, url, body) for body in BODIES]
        started = time.monotonic()
        killer = asyncio.create_task(keep_killing(cluster, kill_every_s, tally))
        await asyncio.gather(*(client() for _ in range(num_clients)))
        killer.cancel()
        print(f"{num_requests} requests in {time.monotonic() - started:.0f} s: {dict(tally)}")
        await ask_whole(session, url, BODIES[0])  # in case the last kill was just now

    await asyncio.sleep(5)  # for the metrics to be exported
    totals = read_metrics(cluster.url)
    left = {name: totals[f"stopline_{name}"] for name in ("kv_cache_usage_ratio", "running_sequences")}
    growth = {name: s.memory_info().rss / rss for name, s, rss in zip(STAGES, stages, memory[0], strict=True)}
    print(f"resumed: {totals.get('stopline_resumed_requests_total', 0):.0f}; at the end: {left}")
    print("memory at the end over a fifth of the way:", {name: round(g, 3) for name, g in growth.items()})
    is_flat = max(growth.values()) <= MAX_MEMORY_GROWTH
    return is_flat and not (tally["WRONG"] or tally["errors"] or any(left.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--kill-every", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--time-limit", type=float, default=1800, metavar="SECONDS")
    options = parser.parse_args()
    os.environ.update(LOCAL_ENVIRONMENT)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster(log_to_driver=False) as cluster,
    ):
        cluster.deploy(write_reciter(Path(folder)), tensor_parallel_size=2)
        soaking = soak(cluster, options.requests, options.clients, options.kill_every)
        is_sound = asyncio.run(asyncio.wait_for(soaking, options.time_limit))
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
