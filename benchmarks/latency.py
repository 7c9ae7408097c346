"""What a user of one server feels: start-up, the prefix cache, neighbours, and waste past a stop."""

import argparse
import asyncio
import itertools
import statistics

from benchmarks import servers
from benchmarks.load import fresh_words, open_session, spread, stream
from tests.support.waiting import wait_for

GREEDY = {"temperature": 0, "ignore_eos": True}
NUM_STOPS = 30


async def prefix_speedups(url: str, repeats: int) -> list[float]:
    async with open_session() as session:
        speedups = []
        for _ in range(repeats):
            prefix = fresh_words(1000)
            cold, warm = [
                await stream(
                    session, url, {**GREEDY, "prompt": f"{prefix} {fresh_words(8)}", "max_tokens": 1}
                )
                for _ in range(2)
            ]
            speedups.append(cold.first_token_s / warm.first_token_s)
        return speedups


async def pause_beside_a_long_prompt(url: str) -> tuple[float, float]:
    """A running stream's longest pause, and how long the 2,000-token prompt that caused it took."""
    async with open_session() as session:
        body = {**GREEDY, "prompt": "Count with me: 1, 2, 3,", "max_tokens": 200}
        running = asyncio.create_task(stream(session, url, body))
        await asyncio.sleep(0.3)
        long = await stream(session, url, {**GREEDY, "prompt": fresh_words(2000), "max_tokens": 1})
        times = (await running).chunk_times
        return max(later - earlier for earlier, later in itertools.pairwise(times)), long.first_token_s


async def meet_a_grammar(url: str) -> tuple[float, float]:
    """As ratios: a stream's longest gap beside a new schema, and the first token with a known one."""
    names = [f"{word}_{index}" for index, word in enumerate(fresh_words(200).split())]
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    response_format = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
    plain = {"temperature": 0, "prompt": "A form:", "max_tokens": 1}
    formatted = {**plain, "response_format": response_format}
    async with open_session() as session:
        gaps = []
        for neighbour in (plain, formatted):
            body = {**GREEDY, "prompt": "Count with me: 1, 2, 3,", "max_tokens": 80}
            running = asyncio.create_task(stream(session, url, body))
            await asyncio.sleep(0.3)
            await stream(session, url, neighbour)
            gaps.append(
                max(later - earlier for earlier, later in itertools.pairwise((await running).chunk_times))
            )
        waits = [
            [(await stream(session, url, body)).first_token_s for body in (plain, formatted)]
            for _ in range(5)
        ]
        return gaps[1] / gaps[0], statistics.median(known / free for free, known in waits)


async def stop_often(url: str) -> None:
    async with open_session() as session:
        for number in range(NUM_STOPS):
            body = {**GREEDY, "prompt": f"Fact {number}: machine learning is", "stop": ".", "max_tokens": 200}
            await stream(session, url, body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with servers.running(servers.stopline(options.model), options.model) as server:
        url = f"{server.url}/v1/completions"
        print(f"Start to first answer: {server.start_s:.0f} s")
        asyncio.run(stop_often(url))
        speedups = asyncio.run(prefix_speedups(url, options.repeats))
        print(f"First token, uncached over cached 1,000-token prefix: {spread(speedups, 1)}")
        pauses, prefills = zip(
            *(asyncio.run(pause_beside_a_long_prompt(url)) for _ in range(options.repeats)), strict=True
        )
        print(f"Longest pause while a 2,000-token prompt arrives: {spread(pauses)} s", end=" ")
        print(f"of the {statistics.median(prefills):.2f} s that the prompt takes")
        gaps, waits = zip(*(asyncio.run(meet_a_grammar(url)) for _ in range(options.repeats)), strict=True)
        print(
            f"Longest gap in a stream beside a new schema, over that beside a plain request: {spread(gaps)}"
        )
        print(f"First token with a schema seen before, over that with none: {spread(waits)}")
        name = "stopline_tokens_past_stop"
        wait_for(lambda: servers.read_metrics(server.url).get(f"{name}_count"), what="the metrics")
        totals = servers.read_metrics(server.url)
        frugal, count = totals[f"{name}_bucket:1.0"], totals[f"{name}_count"]
        print(f"Of {count:.0f} stops, {frugal:.0f} cost at most one further token")


if __name__ == "__main__":
    main()
