"""Stopline beside llama-server, decoding after a long prompt that each has cached.

python -m benchmarks.contexts --llama-server build/bin/llama-server --ggufs FOLDER
"""

import argparse
import asyncio
import statistics
import tempfile
from pathlib import Path

import httpx

from benchmarks import servers
from benchmarks.load import Body, fresh_words, ratios, run_clients, spread
from benchmarks.peers import MODELS, QUANTIZATIONS, count, find_gguf

_NEW_TOKENS = 48


def read(url: str, body: Body) -> float:
    """Caches the prompt. Gives its tokens a second."""
    replies, seconds = asyncio.run(run_clients(f"{url}/v1/completions", [body | {"max_tokens": 1}], 1))
    return count(replies, "prompt") / seconds


def decode(url: str, bodies: list[Body]) -> float:
    """Tokens a second from the first ones on."""
    replies, seconds = asyncio.run(run_clients(f"{url}/v1/completions", bodies, len(bodies)))
    cached = sum(reply.usage["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert cached > 0.99 * count(replies, "prompt"), "the prompts have left the cache"
    waited_s = statistics.mean(reply.first_token_s for reply in replies)
    return (count(replies, "completion") - len(replies)) / (seconds - waited_s)


def copy_slot(url: str, num_slots: int) -> None:
    """Quicker than to have llama-server read the prompt into each."""
    for slot in range(num_slots):
        action, file = "restore" if slot else "save", {"filename": "prompt"}
        httpx.post(f"{url}/slots/{slot}", params={"action": action}, json=file, timeout=60).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-server", default="llama-server", help="a build for this machine")
    parser.add_argument("--ggufs", type=Path, required=True, help="a folder of MODEL-TYPE.gguf files")
    parser.add_argument("--model", default=MODELS[0])
    parser.add_argument("--type", choices=QUANTIZATIONS, default="F16")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, num_clients = options.model, options.clients
    body = {
        "model": model,
        "prompt": fresh_words(options.tokens),
        "max_tokens": _NEW_TOKENS,
        "temperature": 0,
    }
    body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
    # In both servers, every client has a copy of the keys and values to itself.
    our_bodies = [body | {"cache_salt": str(client)} for client in range(num_clients)]
    their_bodies = [body | {"id_slot": client} for client in range(num_clients)]

    gguf = str(find_gguf(options.ggufs, model, options.type))
    sizes = {"num_slots": num_clients, "slot_tokens": options.tokens + 256}
    flags = ["--quantization", QUANTIZATIONS[options.type], "--kv-cache-memory", "6GiB", "--kv-cache-dtype"]
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.running(
            servers.llama_server(options.llama_server, gguf, "--slot-save-path", folder, **sizes), model
        ) as theirs,
    ):
        their_reading = read(theirs.url, their_bodies[0])
        copy_slot(theirs.url, num_clients)
        for dtype in ("auto", "float16"):
            with servers.running(servers.stopline(model, *flags, dtype), model) as ours:
                reading = statistics.median(read(ours.url, each) for each in our_bodies)
                print(
                    f"kv_cache_dtype={dtype}\n  reading: {reading:.0f}, {their_reading:.0f} tokens a second"
                )
                for size in (1, num_clients):
                    own, other = [], []
                    for _ in range(options.rounds):
                        with servers.paused(ours):
                            other.append(decode(theirs.url, their_bodies[:size]))
                        with servers.paused(theirs):
                            own.append(decode(ours.url, our_bodies[:size]))
                    rates = f"{statistics.median(own):.0f}, {statistics.median(other):.0f}"
                    print(f"  {size} client(s): {spread(ratios(own, other))}; {rates}", flush=True)


if __name__ == "__main__":
    main()
