"""The prefix cache's hit rate with two groups and shared system prompts: our router, then Serve's default."""

import asyncio
import os
import random
import tempfile
from pathlib import Path

from benchmarks.load import Body, run_clients
from stopline.app.cli.local_ray import LOCAL_ENVIRONMENT
from tests.support.cluster import running_cluster
from tests.support.reciter import write_reciter

NUM_SYSTEM_PROMPTS, PROMPT_TOKENS, NUM_REQUESTS, NUM_CLIENTS = 24, 512, 480, 6

# 8,192 tokens of this model: each group has room for two thirds of the system prompts.
SETTINGS = {"min_replicas": 2, "kv_cache_memory": "4MiB", "threads_per_rank": 1}


def make_bodies() -> list[Body]:
    chance = random.Random(0)
    systems = [chance.choices(range(5, 400), k=PROMPT_TOKENS) for _ in range(NUM_SYSTEM_PROMPTS)]
    prompts = [chance.choice(systems) + chance.choices(range(5, 400), k=16) for _ in range(NUM_REQUESTS)]
    return [
        {"prompt": prompt, "max_tokens": 1, "stream_options": {"include_usage": True}} for prompt in prompts
    ]


def main() -> None:
    os.environ.update(LOCAL_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder, running_cluster(log_to_driver=False) as cluster:
        model = write_reciter(Path(folder))
        for name, is_ours in (("by prefix", True), ("Serve's default", False)):
            cluster.deploy(model, prefix_routing=is_ours, **SETTINGS)
            replies, _ = asyncio.run(run_clients(f"{cluster.url}/v1/completions", make_bodies(), NUM_CLIENTS))
            cached = sum(reply.usage["prompt_tokens_details"]["cached_tokens"] for reply in replies)
            total = sum(reply.usage["prompt_tokens"] for reply in replies)
            print(f"{name}: {cached / total:.0%} of prompt tokens were cached")


if __name__ == "__main__":
    main()
