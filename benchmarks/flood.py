"""A quiet tenant's time to the first token, while another keeps ten batches' worth of requests open."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import servers
from benchmarks.load import Body, Reply, fresh_words, open_session, spread, stream

KEYS = "loud: loud\nquiet: quiet\n"
PROMPT_WORDS = 32


def make_body(max_tokens: int, **more: int) -> Body:
    return {"prompt": fresh_words(PROMPT_WORDS), "max_tokens": max_tokens, "ignore_eos": True, **more}


async def probe_beside(
    url: str, key: str, num_clients: int, num_probes: int, **probes: tuple[str, int]
) -> tuple[dict[str, list[float]], list[Reply], float]:
    """A probe is a key and a priority. Gives their times, and the clients' replies and tokens a second."""
    is_over = False

    async def keep_asking() -> list[Reply]:
        replies = []
        async with open_session(key) as session:
            while not is_over:
                replies.append(await stream(session, url, make_body(random.randint(24, 72))))
        return replies

    clients = asyncio.gather(*(keep_asking() for _ in range(num_clients)))
    await asyncio.sleep(3)
    started, times = time.perf_counter(), {name: list[float]() for name in probes}
    for _ in range(num_probes):
        for name, (probe_key, priority) in probes.items():
            async with open_session(probe_key) as session:
                times[name].append(
                    (await stream(session, url, make_body(8, priority=priority))).first_token_s
                )
    is_over, ended = True, time.perf_counter()
    replies = [reply for each in await clients for reply in each]
    num_tokens = sum(started < at < ended for reply in replies for at in reply.chunk_times)
    return times, replies, num_tokens / (ended - started)


async def measure(url: str, batch_size: int, num_probes: int) -> None:
    # The probe takes the batch's last place, so it waits for nobody: the strictest baseline.
    alone, _, own_rate = await probe_beside(url, "quiet", batch_size - 1, num_probes, alone=("quiet", 0))
    baseline_s = statistics.median(alone["alone"])
    print(f"First token in a full batch of its own: {spread(alone['alone'], 3)} s")
    probes = {"Another tenant": ("quiet", 0), "The flooder, with a better priority": ("loud", -1)}
    times, flood, rate = await probe_beside(url, "loud", 10 * batch_size, num_probes, **probes)
    for name, seconds in times.items():
        print(f"{name}: {spread(seconds, 3)} s, {statistics.median(seconds) / baseline_s:.2f} times that")
    print(f"All {len(flood)} of the flood ended; first token {spread([r.first_token_s for r in flood])} s")
    print(f"The flood's tokens a second: {rate / own_rate:.2f} of the full batch's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--probes", type=int, default=15)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        (keys_file := Path(folder, "keys.yaml")).write_text(KEYS)
        flags += [f"--api-keys-file={keys_file}", f"--max-batch-size={options.batch_size}"]
        with servers.running(servers.stopline(options.model, *flags), options.model, key="quiet") as server:
            asyncio.run(measure(f"{server.url}/v1/completions", options.batch_size, options.probes))


if __name__ == "__main__":
    main()
