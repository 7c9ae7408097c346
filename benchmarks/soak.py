"""Mixed requests and hang-ups, through kills, a redeploy and a drain. Exits 1 if anything is off.

With `--transfers`, every prompt is read on a prefill group, and the blows fall while its blocks travel.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.load import Body, open_session, stream
from stopline.app.cli.local_ray import LOCAL_ENVIRONMENT
from stopline.app.graph.draining import drain
from tests.support.cluster import Cluster, running_cluster
from tests.support.processes import GroupProcesses, suspended
from tests.support.reciter import EOS, PIECES, write_babbler, write_reciter
from tests.support.waiting import wait_for

TEXT_STAGES = ("Preprocessor", "Postprocessor")
MAX_MEMORY_GROWTH = 1.10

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
# For a model whose answer hangs on its whole context, so that one wrong block shows.
LONG_BODIES: list[Body] = [
    {
        "prompt": random.Random(seed).choices(range(10, len(PIECES)), k=1200),
        "temperature": seed % 2,
        "seed": seed,
        "max_tokens": 20,
        "ignore_eos": True,
    }
    for seed in range(6)
]
# Small steps make a transfer long, and a target that no step meets makes each worth while.
SPLIT = {"prefill_replicas": 1, "max_batch_tokens": 32, "token_target_s": 1e-4, "first_token_target_s": 1e-3}
TRANSFER_BLOWS = ("silent link", "lending rank", "borrowing rank", "lending replica")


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


def is_lending(rank: psutil.Process) -> bool:
    """On one node, a rank listens for nothing but other groups' ranks."""
    sockets = rank.net_connections("tcp")
    ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    return any(each.status == psutil.CONN_ESTABLISHED and each.laddr.port in ports for each in sockets)


def disturb_transfer(cluster: Cluster, victim: str) -> None:
    def find_lender() -> psutil.Process | None:
        with contextlib.suppress(psutil.Error, LookupError, ValueError):  # while a group is being replaced
            replica = cluster.replicas("Prefill")[0]
            return (
                replica
                if cluster.replicas("Engine") and is_lending(GroupProcesses(replica).ranks[0])
                else None
            )
        return None

    lender = wait_for(find_lender, 180, "a transfer")
    if victim == "silent link":
        with suspended(GroupProcesses(lender).ranks[0]):
            time.sleep(10)
    elif victim == "lending replica":
        lender.kill()
    else:
        GroupProcesses(lender if victim == "lending rank" else cluster.replicas("Engine")[0]).ranks[0].kill()


def find_group(cluster: Cluster) -> tuple[psutil.Process, GroupProcesses] | None:
    """None while earlier blows have left none running."""
    for replica in cluster.replicas("Engine"):
        with contextlib.suppress(psutil.Error, LookupError, ValueError):
            return replica, GroupProcesses(replica)
    return None


def disturb(cluster: Cluster, victim: str) -> None:
    if victim in TRANSFER_BLOWS:
        disturb_transfer(cluster, victim)
    elif victim == "redeploy":
        cluster.redeploy(max_n=99)  # any change replaces every replica
    elif victim in TEXT_STAGES:
        cluster.replicas(victim)[0].kill()
    else:
        replica, group = wait_for(partial(find_group, cluster), 180, "a group")
        {"follower": group.ranks[1], "rank 0": group.ranks[0], "mpirun": group.mpirun}.get(
            victim, replica
        ).kill()


async def keep_disturbing(
    cluster: Cluster, options: argparse.Namespace, tally: collections.Counter[str]
) -> None:
    """Each kind of blow once, and then a pause for the new replicas' caches to fill."""
    text_stages = TEXT_STAGES if options.placement == "split" else ()
    blows = (*text_stages, "follower", "replica", "rank 0", "mpirun", "redeploy")
    for victim in TRANSFER_BLOWS if options.transfers else blows:
        await asyncio.sleep(options.pause)
        await asyncio.to_thread(disturb, cluster, victim)
        tally[victim] += 1
    await asyncio.sleep(options.pause)


def measure_memory(cluster: Cluster, placement: str) -> dict[str, int]:
    stages = ("Ingress", *(TEXT_STAGES if placement == "split" else ()))
    return {stage: max(each.memory_info().rss for each in cluster.replicas(stage)) for stage in stages}


async def soak(cluster: Cluster, options: argparse.Namespace) -> bool:
    url = f"{cluster.url}/v1/completions"
    tally: collections.Counter[str] = collections.Counter()
    chance, enough = random.Random(0), asyncio.Event()
    bodies = LONG_BODIES if options.transfers else BODIES

    async def client() -> None:
        while not enough.is_set():
            case = chance.randrange(len(bodies))
            body = bodies[case] | ({"cache_salt": str(chance.random())} if options.transfers else {})
            [manner] = chance.choices(["whole", "stream", "leave a stream", "leave early"], [4, 4, 1, 1])
            try:
                tally[await try_one(session, url, body, expected[case], manner)] += 1
            except aiohttp.ClientError as error:
                print(f"error: {error}")
                tally["errors"] += 1

    async with open_session() as session:
        expected = [await ask_whole(session, url, body) for body in bodies]
        clients = asyncio.gather(*(client() for _ in range(options.clients)))
        await keep_disturbing(cluster, options, tally)
        warm = measure_memory(cluster, options.placement)
        await asyncio.sleep(options.calm)
        growth = {
            stage: rss / warm[stage] for stage, rss in measure_memory(cluster, options.placement).items()
        }
        enough.set()
        await clients
        await asyncio.sleep(3)  # for the last reports
        left = {
            name: cluster.total(f"stopline_{name}") for name in ("kv_cache_usage_ratio", "running_sequences")
        }
        fetched = cluster.total("stopline_fetched_tokens_total")
        print(f"tokens fetched from other groups: {fetched:.0f}")
        print(f"resumed: {cluster.total('stopline_resumed_requests_total'):.0f}; held at the end: {left}")

        # What Ctrl-C and SIGTERM do, with every client in mid-request.
        endless = {"prompt": "6", "max_tokens": 1000, "temperature": 0, "ignore_eos": True}
        whole, _ = await ask_whole(session, url, endless)
        last = asyncio.gather(*(stream(session, url, endless) for _ in range(options.clients)))
        await asyncio.sleep(1)
        await asyncio.to_thread(lambda: (drain(), cluster.clear()))
        tally.update("drained" if reply.text == whole else "WRONG" for reply in await last)

    print(dict(tally))
    print("growth of memory in the calm:", {stage: round(ratio, 3) for stage, ratio in growth.items()})
    is_flat = max(growth.values()) <= MAX_MEMORY_GROWTH
    return (
        is_flat
        and bool(fetched or not options.transfers)
        and not (tally["WRONG"] or tally["errors"] or any(left.values()))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--placement", choices=["split", "colocated"], default="split")
    parser.add_argument("--replicas", type=int, default=2, help="of each stage")
    parser.add_argument("--transfers", action="store_true", help="with separate prefill")
    parser.add_argument("--ranks", type=int, default=2, help="of a group")
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--pause", type=float, default=45, metavar="SECONDS", help="between two blows")
    parser.add_argument("--calm", type=float, default=120, metavar="SECONDS", help="of load after the last")
    parser.add_argument("--time-limit", type=float, default=1800, metavar="SECONDS")
    options = parser.parse_args()
    os.environ.update(LOCAL_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder, running_cluster(log_to_driver=False) as cluster:
        cluster.deploy(
            (write_babbler if options.transfers else write_reciter)(Path(folder)),
            placement=options.placement,
            tensor_parallel_size=options.ranks,
            min_replicas=options.replicas,
            min_stage_replicas=options.replicas,
            max_stage_replicas=options.replicas,
            **(SPLIT if options.transfers else {}),
        )
        is_sound = asyncio.run(asyncio.wait_for(soak(cluster, options), options.time_limit))
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
