"""What it saves to fetch a prompt's blocks, and that the answers stay the same. Exits 1 on a miss.

python -m benchmarks.transfer              two groups and no Ray: fetching against computing
python -m benchmarks.transfer --served     `stopline serve` with and without a prefill group
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import time
from typing import Any

import httpx

from benchmarks import servers
from stopline.deployments.messages import Loan, Sampling, SequenceRequest
from tests.support.lending import borrowing
from tests.support.sequences import Answer, Driver, start_group
from tests.support.waiting import wait_for

MAX_RATIO = 0.2
_MAX_ATTEMPTS = 4  # the router goes by measured times, and may find a prompt quicker to read where it is
_FIELDS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 1, "seed": 7},
    "logprobs": {"temperature": 0, "logprobs": True, "top_logprobs": 3},
    "grammar": {"temperature": 1, "seed": 1, "guided_regex": r"The colou?r is [a-z]{3,12}\."},
    "n": {"temperature": 1, "seed": 3, "n": 3, "logprobs": True},
}


def make_request(length: int, seed: int, max_tokens: int = 1) -> SequenceRequest:
    prompt_ids = random.Random(seed).choices(range(100, 30_000), k=length)
    return SequenceRequest(
        prompt_ids=prompt_ids, max_tokens=max_tokens, sampling=Sampling(temperature=0, logprobs=5)
    )


async def time_answer(group: Driver, request: SequenceRequest) -> tuple[float, Answer]:
    began_at = time.perf_counter()
    [answer] = group.submit(request)
    while not answer.is_over:
        await asyncio.sleep(0.002)
    return time.perf_counter() - began_at, answer


async def find_longest_gap_s(stream: Answer, during: "asyncio.Future[Any]") -> float:
    times = [time.perf_counter()]
    while not during.done():
        count = len(stream.outputs)
        while len(stream.outputs) == count:
            await asyncio.sleep(0.001)
        times.append(time.perf_counter())
    return max(later - earlier for earlier, later in itertools.pairwise(times))


async def compare_groups(options: argparse.Namespace) -> bool:
    settings = {"engine": "pytorch", "device": "cpu", "kv_cache_memory": "400MiB"}
    lender, borrower = await asyncio.gather(
        start_group(options.model, 2304, "127.0.0.1", **settings, tensor_parallel_size=options.lender_ranks),
        start_group(options.model, 2304, "127.0.0.1", **settings, kv_cache_host_memory="1GiB"),
    )
    try:
        await lender.until(lambda: lender.steps)
        loan = Loan(lender.steps[0].lending.terms, options.tokens)
        await asyncio.gather(*(time_answer(each, make_request(64, -1)) for each in (lender, borrower)))
        rows, is_same = [], True
        requests = [make_request(options.tokens, seed) for seed in range(3)]
        for request in requests:
            compute_s, computed = await time_answer(lender, request)
            fetch_s, fetched = await time_answer(borrower, borrowing(request, loan))
            rows.append((compute_s, fetch_s))
            is_same &= fetched.token_ids == computed.token_ids and fetched.admission.fetched_tokens > 0
            is_same &= fetched.logprobs == computed.logprobs or options.lender_ranks > 1
        compute_s, fetch_s = map(statistics.median, zip(*rows, strict=True))
        print(
            f"to the first token after {options.tokens}: computed {compute_s:.2f} s, fetched {fetch_s:.2f} s"
        )
        print(f"ratio {fetch_s / compute_s:.3f}, at most {MAX_RATIO}; the same logprobs: {is_same}")
        host_s, recalled = await time_answer(borrower, requests[0])
        print(
            f"again, with {recalled.admission.cached_tokens} tokens cached or in main memory: {host_s:.2f} s"
        )

        await time_answer(lender, lent := make_request(options.tokens, 3))
        [stream] = borrower.submit(make_request(16, 4, max_tokens=2000))
        await borrower.until(lambda: stream.outputs)
        for name, work in {
            "alone": lambda: asyncio.sleep(1),
            "beside a fetch": lambda: time_answer(borrower, borrowing(lent, loan)),
            "beside a prompt": lambda: time_answer(borrower, make_request(options.tokens, 5)),
        }.items():
            gap_s = await find_longest_gap_s(stream, asyncio.ensure_future(work()))
            print(f"a stream's longest gap {name}: {gap_s * 1000:.0f} ms")
        return is_same and fetch_s / compute_s <= MAX_RATIO
    finally:
        await asyncio.gather(lender.engine.close(), borrower.engine.close())


def are_all_serving(url: str) -> bool:
    [model] = httpx.get(f"{url}/admin/status").raise_for_status().json()["models"]
    num_serving = sum(group["state"] == "serving" for group in model["groups"])
    return bool(num_serving > model["settings"]["prefill_replicas"])


def collect_answers(model: str, *flags: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each kind of request, all that must be equal, and its first choice's explanation."""
    answers = {}
    with servers.running(servers.stopline(model, "--kv-cache-memory", "400MiB", *flags), model) as server:
        wait_for(lambda: are_all_serving(server.url), what="the prefill group")
        for number, (name, fields) in enumerate(_FIELDS.items()):
            notes = " ".join(f"Crate {number}{each} is {('red', 'blue')[each % 2]}." for each in range(50))
            messages = [{"role": "user", "content": f"{notes} Tell me about one crate."}]
            body = {"model": model, "messages": messages, "max_tokens": 24, "explain": True, **fields}
            for attempt in range(_MAX_ATTEMPTS if flags else 1):
                url, fresh = f"{server.url}/v1/chat/completions", body | {"cache_salt": f"{name} {attempt}"}
                reply = httpx.post(url, json=fresh, timeout=120).raise_for_status().json()
                if reply["choices"][0]["explanation"]["fetched_tokens"]:
                    break
            explanations = [choice.pop("explanation") for choice in reply["choices"]]
            answers[name] = json.dumps([reply["choices"], reply["usage"]]), explanations[0]
    return answers


def compare_servers(options: argparse.Namespace) -> bool:
    split, mixed = collect_answers(options.model, "--prefill-replicas", "1"), collect_answers(options.model)
    for name, (answer, why) in split.items():
        same = "the same" if answer == mixed[name][0] else "DIFFERENT"
        print(f"{name}: {same}; read on {why['prompt_source']}, {why['fetched_tokens']} tokens fetched")
    return all(answer == mixed[name][0] and why["fetched_tokens"] for name, (answer, why) in split.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--lender-ranks", type=int, default=1)
    parser.add_argument("--served", action="store_true")
    options = parser.parse_args()
    sys.exit(
        0 if (compare_servers(options) if options.served else asyncio.run(compare_groups(options))) else 1
    )


if __name__ == "__main__":
    main()
