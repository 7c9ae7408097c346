"""The general model beside `transformers serve --continuous-batching`, through HTTP, on the same weights.

python -m benchmarks.general

The model must be one that the fused model does not take. Both servers compute in float32 on CPU. They stay
up together and are measured in turns, in case the machine drifts.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import servers
from benchmarks.load import fresh_words, ratios, run_clients, spread
from stopline.deployments.config import ModelConfig
from stopline.deployments.model.files import locate

_PROMPT_TOKENS = 70
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def transformers_serve(model: str) -> servers.Command:
    program = [str(Path(sys.executable).with_name("transformers")), "serve", model, "--continuous-batching"]
    return lambda port: [*program, "--device", "cpu", "--dtype", "float32", "--port", str(port)]


def link_with_template(model: str, folder: Path) -> None:
    """A base model has no chat template, and an instructed one would end its answers early with its own."""
    for path in locate(ModelConfig(model=model), weights=True).iterdir():
        if not path.name.startswith("chat_template"):
            (folder / path.name).symlink_to(path.resolve())
    (folder / "chat_template.jinja").write_text(_PLAIN_TEMPLATE)


def measure(url: str, model: str, num_clients: int, new_tokens: int) -> float:
    """Tokens a second, for one greedy request from each client. No two prompts share a block."""
    bodies = [
        {
            "model": model,
            "messages": [{"role": "user", "content": fresh_words(_PROMPT_TOKENS)}],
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
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as model, contextlib.ExitStack() as stack:
        link_with_template(options.model, Path(model))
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
