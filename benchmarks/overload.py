"""`stopline serve` on a simulated engine, under more load than it can serve. Exits with 1 on a missed target.

The engine sets the pace, and the queue is eight batches long, as it is by default on a GPU.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks import servers
from benchmarks.graph import MODEL
from benchmarks.load import fresh_words, open_session, stream

KEYS = """
loud: loud-key
quiet: quiet-key
single: {key: single-key, max_concurrent_requests: 1}
"""
BATCH_SIZE, STEP_MS, ANSWER_TOKENS = 32, 50, 40
CAPACITY = BATCH_SIZE / (ANSWER_TOKENS * STEP_MS / 1000)  # requests a second
FLAGS = (
    *("--engine=simulated", f"--simulated-profile={json.dumps({'base_ms': STEP_MS})}"),
    *(f"--max-batch-size={BATCH_SIZE}", f"--max-open-requests={8 * BATCH_SIZE}"),
)


class Outcome(NamedTuple):
    status: int
    sent_at: float
    ended_at: float


def median_s(outcomes: Sequence[Outcome], status: int) -> float:
    return statistics.median(each.ended_at - each.sent_at for each in outcomes if each.status == status)


class Trial:
    def __init__(self, server: servers.Server) -> None:
        self.misses: list[str] = []
        self._server, self._url = server, f"{server.url}/v1/completions"

    def report(self, name: str, figure: str, is_met: bool = True) -> None:
        print(f"{'' if is_met else 'MISSED':<7}{name:<58}{figure}", flush=True)
        self.misses += [] if is_met else [name]

    async def ask(self, session: aiohttp.ClientSession, max_tokens: int) -> Outcome:
        """Anything but an answer or a 429 ends the benchmark."""
        sent_at, body = time.perf_counter(), {"prompt": fresh_words(70), "max_tokens": max_tokens}
        async with session.post(self._url, json=body) as response:
            text = await response.text()
            assert response.status == 200 or (response.status == 429 and "Retry-After" in response.headers), (
                text
            )
            return Outcome(response.status, sent_at, time.perf_counter())

    async def burst(self, key: str, count: int, max_tokens: int) -> list[Outcome]:
        async with open_session(key) as session:
            return await asyncio.gather(*(self.ask(session, max_tokens) for _ in range(count)))

    @contextlib.asynccontextmanager
    async def neighbour(self) -> AsyncIterator[list[float]]:
        """Another tenant's waits for its first token, one request after another."""
        waits: list[float] = []
        is_over = False

        async def keep_asking() -> None:
            async with open_session("quiet-key") as session:
                while not is_over:
                    await asyncio.sleep(random.uniform(0, 0.1))
                    reply = await stream(session, self._url, {"prompt": fresh_words(70), "max_tokens": 1})
                    waits.append(time.perf_counter() - reply.sent_at)

        # On a loop of its own, or it would wait for the flood's clients rather than for the server.
        asking = asyncio.create_task(asyncio.to_thread(asyncio.run, keep_asking()))
        try:
            yield waits
        finally:
            is_over = True
        await asking

    async def offer(self, rate: float, seconds: float) -> tuple[list[Outcome], float]:
        """Requests come at random, whatever becomes of them. Also gives the answers a second."""
        async with open_session("loud-key") as session:
            began_at = due_at = time.perf_counter()
            calls = []
            while (due_at := due_at + random.expovariate(rate)) < began_at + seconds:
                await asyncio.sleep(due_at - time.perf_counter())
                length = random.randint(ANSWER_TOKENS // 2, ANSWER_TOKENS * 3 // 2)
                calls.append((asyncio.create_task(self.ask(session, length)), length))
            ended = [(call.result(), length) for call, length in calls if call.done()]
            for call, _ in calls:
                call.cancel()
        settled_at = began_at + 2 * BATCH_SIZE / CAPACITY
        num_tokens = sum(
            length for each, length in ended if each.status == 200 and each.ended_at > settled_at
        )
        return [each for each, _ in ended], num_tokens / ANSWER_TOKENS / (time.perf_counter() - settled_at)

    def measure_memory(self) -> collections.Counter[str]:
        """MiB, by role."""
        sizes: collections.Counter[str] = collections.Counter()
        for process in self._server.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                for role in ("Proxy", "Ingress", "Engine"):
                    if role in "".join(process.cmdline()[:1]):
                        sizes[role] += process.memory_info().rss // 2**20
                        sizes[f"{role} processes"] += 1
        return sizes

    async def ten_times_the_load(self, seconds: float) -> None:
        async with self.neighbour() as usual:
            await self.offer(0.8 * CAPACITY, seconds / 3)
        async with self.neighbour() as waits:
            outcomes, rate = await self.offer(10 * CAPACITY, seconds)
        self.report(
            "Ten times the load: answers, of the engine's most",
            f"{rate / CAPACITY:.2f}",
            rate >= 0.9 * CAPACITY,
        )
        usual_s, refusal_s = statistics.median(usual), median_s(outcomes, 429)
        self.report(
            "  a refusal, over a usual first token",
            f"{refusal_s / usual_s:.2f} ({refusal_s * 1e3:.0f} ms)",
            refusal_s < usual_s,
        )
        ratio = statistics.median(waits) / usual_s
        self.report(
            "  another tenant's first token, over its usual",
            f"{ratio:.2f} ({usual_s * 1e3:.0f} ms usually)",
            ratio < 1.5,
        )

    async def refusals_at_once(self, count: int) -> None:
        before = self.measure_memory()["Ingress processes"]
        async with self.neighbour() as waits:
            outcomes = await self.burst("single-key", count, 2 * ANSWER_TOKENS)
        num_served = sum(each.status == 200 for each in outcomes)
        self.report(f"{count} at once on a key limited to 1: served", str(num_served), num_served == 1)
        self.report("  a refusal", f"{median_s(outcomes, 429):.2f} s")
        self.report("  another tenant's longest wait", f"{max(waits):.2f} s")
        after = self.measure_memory()["Ingress processes"]
        self.report("  ingress replicas", f"{before}, then {after}", after <= before)

    async def floods(self, count: int, num_floods: int, calm_s: float) -> None:
        sizes, outcomes = [self.measure_memory()], []
        async with self.neighbour() as waits:
            for _ in range(num_floods):
                outcomes += await self.burst("loud-key", count, 2)
                sizes.append(self.measure_memory())
        statuses = collections.Counter(each.status for each in outcomes)
        self.report(
            f"{num_floods} floods of {count}: served, refused, broken", f"{statuses[200]}, {statuses[429]}, 0"
        )
        self.report(
            "  another tenant's median and longest wait",
            f"{statistics.median(waits):.2f} s, {max(waits):.2f} s",
        )
        await asyncio.sleep(calm_s)
        sizes.append(self.measure_memory())
        for role in ("Proxy", "Ingress", "Engine"):
            before, *during, calm = (each[role] // each[f"{role} processes"] for each in sizes)
            figure = f"{before}; {' '.join(map(str, during))}; {calm}"
            self.report(
                f"  {role}, MiB: before; after each; in the calm",
                figure,
                max(during) < 1.1 * during[0] and calm < 1.1 * before,
            )


async def measure(trial: Trial, seconds: float, num_floods: int) -> None:
    await trial.burst("loud-key", BATCH_SIZE, 2)
    await trial.refusals_at_once(300)
    await trial.floods(1000, num_floods, calm_s=seconds)
    await trial.ten_times_the_load(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of the steady overload, and of the calm")
    parser.add_argument("--floods", type=int, default=10)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        (keys_file := Path(folder, "keys.yaml")).write_text(KEYS)
        command = servers.stopline(MODEL, *FLAGS, f"--api-keys-file={keys_file}", *flags)
        with servers.running(command, MODEL, key="quiet-key") as server:
            asyncio.run(measure(trial := Trial(server), options.seconds, options.floods))
    raise SystemExit(bool(trial.misses))


if __name__ == "__main__":
    main()
