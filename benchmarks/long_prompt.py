"""The whole server's CPU for a long prompt, over that of tokenizing it in the quickest way there is."""

import argparse
import asyncio
import time

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.graph import MODEL, Meter, make_settings, stopline_serve
from benchmarks.load import fresh_words, run_clients, spread
from benchmarks.servers import Server, running

NUM_PROMPTS = 12


def measure(server: Server, meter: Meter, num_tokens: int) -> float:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    texts = [fresh_words(num_tokens) for _ in range(NUM_PROMPTS)]
    bodies = [{"messages": [{"role": "user", "content": text}], "max_tokens": 1} for text in texts]
    started = time.process_time()
    for text in texts:
        assert len(tokenizer.encode_batch_fast([text])[0].ids) >= num_tokens
    tokenizing_s = time.process_time() - started
    spent = meter.spend(lambda: asyncio.run(run_clients(f"{server.url}/v1/chat/completions", bodies, 1)))
    return sum(spent.values()) / tokenizing_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=30_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with running(stopline_serve(make_settings(0, 1)), MODEL) as server:
        meter = Meter(server)
        print(spread([measure(server, meter, options.tokens) for _ in range(options.repeats)]))


if __name__ == "__main__":
    main()
