"""What a token costs in the postprocessor's text logic. Needs no model: python -m benchmarks.stops"""

import argparse
import random
import re
import sys
import time
from collections import defaultdict
from itertools import count
from operator import truediv
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from stopline.deployments.messages import Job, Output, PreparedPrompt, Stops
from stopline.deployments.messages.config import StopConfig
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.postprocess.answers.planner import Planner

MAX_RATIO_OF_100_STRINGS = 1.10
MAX_RATIO_OF_LONG_ANSWER = 1.10

# Python's own manual, as prose and code, cut roughly as a tokenizer would.
TOKENS = re.findall(r" ?\w{1,6}| ?[^\w\s]|\s+", topics["specialnames"] + topics["compound"])[:10_000]
PIECES = sorted(set(TOKENS))
_ID_OF = {piece: token_id for token_id, piece in enumerate(PIECES)}
OUTPUTS = [Output(0, [_ID_OF[token]]) for token in TOKENS]
VOCABULARY = Vocabulary([piece.encode() for piece in PIECES], frozenset(), strips_first_space=False)
_WORDS = [piece.strip() for piece in PIECES if piece.strip().isalpha()]
_unique = count()


def near_misses(number: int) -> tuple[str, ...]:
    """Words of the text with an ending that never comes, so that matching often begins."""
    return tuple(f"{word}\0" for word in random.Random(0).sample(_WORDS, number))


def seconds_per_token(planner: Planner, stops: dict[str, Any], num_tokens: int, is_new: bool) -> float:
    """Of streamed answers, one token a step, planning included. New stops find no automaton ready."""
    started = time.process_time()
    for start in range(0, len(OUTPUTS), num_tokens):
        fields = stops | {"strings": (*stops["strings"], f"\0{next(_unique)}")} if is_new else stops
        prompt = PreparedPrompt(token_ids=[0], max_tokens=num_tokens)
        job = Job(
            id="", arrived_at=0, model_identity="", prompts=[prompt], stops=Stops(**fields), stream=True
        )
        generation = planner.plan(job)
        for output in OUTPUTS[start : start + num_tokens]:
            generation.feed(output)
    return (time.process_time() - started) / len(OUTPUTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="medians are reported")
    rounds = parser.parse_args().rounds
    cases: dict[str, tuple[dict[str, Any], bool]] = {
        "no stops": ({}, False),
        "1 string": ({"strings": near_misses(1)}, False),
        "100 strings": ({"strings": near_misses(100)}, False),
        "1 string, new in each request": ({"strings": near_misses(1)}, True),
        "100 strings, new in each request": ({"strings": near_misses(100)}, True),
        "pattern": ({"patterns": (r"\b\d{3}-\d{4}\0",)}, False),
        "pattern that holds all text": ({"patterns": (r"(?s).+\0",)}, False),
        "repetition": ({"criteria": ({"type": "repetition"},)}, False),
    }
    planners = {name: Planner(VOCABULARY, StopConfig()) for name in cases}
    costs: dict[tuple[str, int], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, (stops, is_new) in cases.items():
            for length in (1000, 10_000):
                costs[name, length].append(seconds_per_token(planners[name], stops, length, is_new))

    def ratio(case: tuple[str, int], baseline: tuple[str, int]) -> float:
        """Taken within each round, since a machine's speed drifts."""
        return median(map(truediv, costs[case], costs[baseline]))

    print("| Stops | µs a token, 1,000 tokens | 10,000 tokens | Ratio |\n|---|---|---|---|")
    growth = {name: ratio((name, 10_000), (name, 1000)) for name in cases}
    for name in cases:
        short, long = (median(costs[name, length]) * 1e6 for length in (1000, 10_000))
        print(f"| {name} | {short:.2f} | {long:.2f} | {growth[name]:.2f} |")
    many = ratio(("100 strings", 1000), ("1 string", 1000))
    print(f"\n100 strings against 1: {many:.2f} (target: under {MAX_RATIO_OF_100_STRINGS:.2f})")
    for length in (1000, 10_000):
        new = ratio(("100 strings, new in each request", length), ("1 string, new in each request", length))
        print(f"  when they are new in each request of {length:,} tokens: {new:.2f}")
    print(f"10,000 tokens against 1,000: {max(growth.values()):.2f} (under {MAX_RATIO_OF_LONG_ANSWER:.2f})")
    return int(many >= MAX_RATIO_OF_100_STRINGS or max(growth.values()) >= MAX_RATIO_OF_LONG_ANSWER)


if __name__ == "__main__":
    sys.exit(main())
