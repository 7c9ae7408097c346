"""Stopline beside its peers, through HTTP, on the same weights and workload. See docs/performance.md."""

import argparse
import asyncio
import functools
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks import servers
from benchmarks.load import Body, fresh_words, ratios, run_clients, spread
from stopline.deployments.config import ModelConfig
from stopline.deployments.model.tokenizer import load_tokenizer

NEW_TOKENS = 64
_OVERHEAD_TOKENS = 42  # the chat template and the instruction

Figures = dict[str, dict[str, dict[str, list[float]]]]  # server, workload, measure: one value a repeat


@dataclass(frozen=True)
class Workload:
    num_clients: int
    num_requests: int
    prompt_tokens: int


SHORT = {"1 client": Workload(1, 6, 70), "16 clients": Workload(16, 32, 70)}
LONG = {"1 client, 2,000 tokens": Workload(1, 2, 2000), "16 clients, 2,000 tokens": Workload(16, 16, 2000)}
_WARM_UP = Workload(4, 4, 70)

# Each peer, and the server of ours that is held against it.
PAIRS = {
    "transformers serve": "Stopline",
    "llama-server F16": "Stopline",
    "llama-server Q8_0": "Stopline int8",
}


@functools.cache
def find_eos(model: str) -> int:
    return load_tokenizer(ModelConfig(model=model)).eos_token_id


def make_body(model: str, prompt_tokens: int) -> Body:
    """Chat, which every peer serves. The system prompt differs too, so that no prefix is shared."""
    words = fresh_words(prompt_tokens - _OVERHEAD_TOKENS + 16)
    messages = [
        {"role": "system", "content": words},
        {"role": "user", "content": "Write a very long story about the words above, in ten chapters."},
    ]
    # After a long jumble a small model may say nothing. Only the peers of the long workloads take a bias.
    bias = {"logit_bias": {find_eos(model): -100}} if prompt_tokens > _WARM_UP.prompt_tokens else {}
    return {
        **bias,
        "model": model,
        "messages": messages,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "stream_options": {"include_usage": True},
    }


def measure(url: str, model: str, workload: Workload) -> dict[str, float]:
    bodies = [make_body(model, workload.prompt_tokens) for _ in range(workload.num_requests)]
    replies, seconds = asyncio.run(run_clients(f"{url}/v1/chat/completions", bodies, workload.num_clients))
    return {
        "tokens a second": sum(reply.usage["completion_tokens"] for reply in replies) / seconds,
        "first token, ms": statistics.median(reply.first_token_s for reply in replies) * 1000,
        "tokens in": statistics.mean(reply.usage["prompt_tokens"] for reply in replies),
        "tokens out": statistics.mean(reply.usage["completion_tokens"] for reply in replies),
    }


def take_turn(
    name: str, command: servers.Command, model: str, workloads: dict[str, Workload], figures: Figures
) -> None:
    with servers.running(command, model) as server:
        print(f"{name}: first answer after {server.start_s:.0f} s", flush=True)
        measure(server.url, model, _WARM_UP)
        for label, workload in workloads.items():
            found = measure(server.url, model, workload)
            print(f"  {label}: " + "; ".join(f"{k} {v:.0f}" for k, v in found.items()), flush=True)
            for quantity, value in found.items():
                figures.setdefault(name, {}).setdefault(label, {}).setdefault(quantity, []).append(value)


def choose_servers(options: argparse.Namespace) -> dict[str, servers.Command]:
    """In an order that puts each peer next to its rival, since a shared machine's speed drifts."""
    chosen = {}
    if not options.no_transformers:
        chosen["transformers serve"] = servers.transformers_serve(options.model)
    chosen["Stopline"] = servers.stopline(options.model)
    if options.f16:
        chosen["llama-server F16"] = servers.llama_server(options.llama_server, options.f16)
    if options.q8:
        chosen["Stopline int8"] = servers.stopline(options.model, "--quantization", "int8")
        chosen["llama-server Q8_0"] = servers.llama_server(options.llama_server, options.q8)
    return chosen


def compare(figures: Figures, measure: str) -> dict[str, dict[str, list[float]]]:
    """Ours over the peer's, for each peer and workload."""
    return {
        peer: {
            name: ratios(figures[ours][name][measure], theirs[measure])
            for name, theirs in figures[peer].items()
        }
        for peer, ours in PAIRS.items()
        if peer in figures
    }


def plot(speedups: dict[str, dict[str, list[float]]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [
        (f"{peer}: {name}", values) for peer, by_name in speedups.items() for name, values in by_name.items()
    ]
    figure = Figure(figsize=(8, 1.3 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, (_, values) in enumerate(rows):
        median = statistics.median(values)
        axes.barh(position, median, xerr=[[median - min(values)], [max(values) - median]], color="#3b7dd8")
        axes.annotate(f"{median:.2f}x", (0.03, position), color="white", weight="bold", va="center")
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linestyle=":")
    axes.set(title=title, xlabel="Stopline's tokens a second over the peer's (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server", default="llama-server", help="a build for this machine")
    parser.add_argument("--f16", help="the model as an F16 GGUF file")
    parser.add_argument("--q8", help="the model as a Q8_0 GGUF file")
    parser.add_argument("--no-transformers", action="store_true", help="leave out the slowest peer")
    parser.add_argument("--long", action="store_true", help="2,000-token prompts too, beside llama-server")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="where to keep every figure")
    options = parser.parse_args()

    figures: Figures = {}
    for _ in range(options.repeats):
        for name, command in choose_servers(options).items():
            is_long = options.long and name != "transformers serve"
            take_turn(name, command, options.model, SHORT | LONG if is_long else SHORT, figures)

    for quantity in ("tokens a second", "first token, ms"):
        print(f"\nOurs over theirs: {quantity}")
        for peer, by_workload in compare(figures, quantity).items():
            for label, values in by_workload.items():
                ours, theirs = (statistics.median(figures[n][label][quantity]) for n in (PAIRS[peer], peer))
                print(f"  {peer:<20}{label:<26}{spread(values):<20}{ours:.0f} against {theirs:.0f}")
    if options.json:
        options.json.write_text(json.dumps(figures))
    if options.plot:
        plot(compare(figures, "tokens a second"), options.model.rpartition("/")[2], options.plot)


if __name__ == "__main__":
    main()
