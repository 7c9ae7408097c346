"""The general model beside `transformers serve --continuous-batching`, through HTTP, on the same weights.

python -m benchmarks.general

Both servers compute in float32 on CPU. They stay up together and are measured in turns, in case the machine
drifts. `--model` must have a chat template, and be a Llama or an architecture that is never fused.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import servers
from benchmarks.load import fresh_words, ratios, run_clients, spread
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.files.locating import locate, read_json

_STORY = {"role": "user", "content": "Write a very long story about the words above, in ten chapters."}
_NUM_WORDS = 44  # which make a prompt of about 70 tokens


def transformers_serve(model: str) -> servers.Command:
    """With less than its usual cache, which it fills at start, since the servers share the machine."""
    return lambda port: [*servers.transformers_serve(model)(port), "--cb-max-memory-percent", "0.2"]


def link_unfused(model: str, folder: Path) -> None:
    """A Llama becomes a Granite with the same arithmetic, which the fused model does not know."""
    source = locate(ModelConfig(model=model), weights=True)
    config = read_json(source / "config.json")
    if config["model_type"] == "llama":
        scale = (config["hidden_size"] / config["num_attention_heads"]) ** -0.5
        config |= {
            "model_type": "granite",
            "architectures": ["GraniteForCausalLM"],
            "attention_multiplier": scale,
        }
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())


def measure(url: str, model: str, num_clients: int, new_tokens: int) -> float:
    """Tokens a second, for one greedy request from each client. No two prompts share a block."""
    bodies = [
        {
            "model": model,
            "messages": [{"role": "system", "content": fresh_words(_NUM_WORDS)}, _STORY],
            "max_tokens": new_tokens,
            "temperature": 0,
            "stream_options": {"include_usage": True},
        }
        for _ in range(num_clients)
    ]
    replies, seconds = asyncio.run(run_clients(f"{url}/v1/chat/completions", bodies, num_clients))
    return sum(reply.usage["completion_tokens"] for reply in replies) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as model, contextlib.ExitStack() as stack:
        link_unfused(options.model, Path(model))
        commands = {"Stopline": servers.stopline(model), "transformers serve": transformers_serve(model)}
        urls = {
            name: stack.enter_context(servers.running(each, model)).url for name, each in commands.items()
        }
        for url in urls.values():
            measure(url, model, 2, 4)  # warms up
        rates: dict[str, list[float]] = {name: [] for name in urls}
        for _ in range(options.rounds):
            for name, url in urls.items():
                rates[name].append(measure(url, model, options.clients, options.new_tokens))
                print(f"{name}: {rates[name][-1]:.0f} tokens a second", flush=True)
    ours, theirs = rates.values()
    medians = f"{statistics.median(ours):.0f} against {statistics.median(theirs):.0f} tokens a second"
    print(f"\nOurs over theirs at {options.clients} clients: {spread(ratios(ours, theirs))}, {medians}")


if __name__ == "__main__":
    main()
