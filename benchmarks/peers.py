"""Stopline beside llama-server, through HTTP, on the same weights and workload. See docs/performance.md.

python -m benchmarks.peers --llama-server build/bin/llama-server --ggufs FOLDER
"""

import argparse
import asyncio
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.bandwidth import measure_cpu_bandwidth
from benchmarks.load import Reply, fresh_words, ratios, run_clients, spread

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
QUANTIZATIONS = {"F16": "none", "Q8_0": "int8", "Q4_0": "int4"}  # ours that is held against each GGUF type
WORKLOADS = ("1 client", "16 clients", "2,000-token prompt")

_PROMPT_TOKENS, _NEW_TOKENS = 70, 64
_OVERHEAD_TOKENS = 26  # the chat template and the instruction

Round = dict[str, float]  # tokens a second by workload, and while one client's answer was being decoded


def find_gguf(folder: Path, model: str, gguf_type: str) -> Path:
    return folder / f"{model.rpartition('/')[2]}-{gguf_type}.gguf"


def ask(
    url: str, model: str, num_clients: int, num_requests: int, sizes: tuple[int, int]
) -> tuple[list[Reply], float]:
    """Greedy chats of these sizes, in and out. The system prompts differ, so that no prefix is shared."""
    story = {"role": "user", "content": "Write a very long story about the words above, in ten chapters."}
    bodies = [
        {
            "model": model,
            "messages": [{"role": "system", "content": fresh_words(sizes[0] - _OVERHEAD_TOKENS)}, story],
            "max_tokens": sizes[1],
            "ignore_eos": True,
            "temperature": 0,
            "stream_options": {"include_usage": True},
        }
        for _ in range(num_requests)
    ]
    return asyncio.run(run_clients(f"{url}/v1/chat/completions", bodies, num_clients))


def count(replies: Sequence[Reply], kind: str) -> int:
    return sum(reply.usage[f"{kind}_tokens"] for reply in replies)


def take_round(url: str, model: str, workloads: Sequence[str]) -> Round:
    rates = {}
    if "1 client" in workloads:
        replies, seconds = ask(url, model, 1, 2, (_PROMPT_TOKENS, _NEW_TOKENS))
        rates["1 client"] = count(replies, "completion") / seconds
        decoding_s = seconds - sum(reply.first_token_s for reply in replies)
        rates["decoding"] = (count(replies, "completion") - len(replies)) / decoding_s
    if "16 clients" in workloads:
        replies, seconds = ask(url, model, 16, 16, (_PROMPT_TOKENS, _NEW_TOKENS))
        rates["16 clients"] = count(replies, "completion") / seconds
    if "2,000-token prompt" in workloads:
        replies, seconds = ask(url, model, 1, 1, (2000, 1))
        rates["2,000-token prompt"] = count(replies, "prompt") / seconds
    return rates


def take_rounds(
    name: str, command: servers.Command, model: str, workloads: Sequence[str], num_rounds: int
) -> list[Round]:
    rounds: list[Round] = []
    if not num_rounds:
        return rounds
    with servers.running(command, model) as server:
        ask(server.url, model, 4, 4, (_OVERHEAD_TOKENS + 4, 8))  # warms up
        for _ in range(num_rounds):
            rounds.append(take_round(server.url, model, workloads))
            print(f"  {name}: " + "; ".join(f"{k} {v:.0f}" for k, v in rounds[-1].items()), flush=True)
    return rounds


def compare(model: str, gguf_type: str, options: argparse.Namespace) -> dict[str, Any]:
    """One server runs at a time. The peer's rounds come before and after ours, in case the machine drifts."""
    name, quantization = model.rpartition("/")[2], QUANTIZATIONS[gguf_type]
    gguf = find_gguf(options.ggufs, model, gguf_type)
    peer = ("llama-server", servers.llama_server(options.llama_server, str(gguf)), model, options.workloads)
    print(f"{name}, {gguf_type}", flush=True)
    theirs = take_rounds(*peer, options.rounds // 2)
    command = servers.stopline(model, "--quantization", quantization)
    ours = take_rounds("Stopline", command, model, options.workloads, options.rounds)
    # Our weights have as many bits as the file's.
    limit = measure_cpu_bandwidth() / gguf.stat().st_size
    theirs += take_rounds(*peer, options.rounds - len(theirs))
    label = f"{name}, {'16-bit' if quantization == 'none' else quantization} over {gguf_type}"
    return {"label": label, "ours": ours, "theirs": theirs, "limit": limit}


def column(row: dict[str, Any], side: str, key: str) -> list[float]:
    return [each[key] for each in row[side]]


def speedups(row: dict[str, Any], workload: str) -> list[float]:
    return ratios(column(row, "ours", workload), column(row, "theirs", workload))


def print_table(rows: list[dict[str, Any]], workloads: Sequence[str]) -> None:
    print("\nTokens a second: ours over theirs, as the median and range, then ours and theirs.\n")
    headings = ["", *workloads] + ["Share of the bandwidth limit"] * ("1 client" in workloads)
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    for row in rows:
        cells = [row["label"]]
        for workload in workloads:
            ours, theirs = (statistics.median(column(row, side, workload)) for side in ("ours", "theirs"))
            cells.append(f"{spread(speedups(row, workload))}; {ours:.0f}, {theirs:.0f}")
        if "1 client" in workloads:
            rates = (statistics.median(column(row, side, "decoding")) for side in ("ours", "theirs"))
            cells.append(", ".join(f"{rate / row['limit']:.0%}" for rate in rates))
        print("| " + " | ".join(cells) + " |")


def plot(results: list[dict[str, Any]], workloads: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [(f"{row['label']}: {name}", speedups(row, name)) for row in results for name in workloads]
    figure = Figure(figsize=(10, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, (_, values) in enumerate(rows):
        median = statistics.median(values)
        axes.barh(position, median, xerr=[[median - min(values)], [max(values) - median]], color="#3b7dd8")
        axes.annotate(f"{median:.2f}x", (0.03, position), color="white", weight="bold", va="center")
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linestyle=":")
    axes.set(xlabel="Stopline's tokens a second over llama-server's (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-server", default="llama-server", help="a build for this machine")
    parser.add_argument("--ggufs", type=Path, required=True, help="a folder of MODEL-TYPE.gguf files")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--types", nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="where to keep every figure")
    options = parser.parse_args()

    rows = [compare(model, gguf_type, options) for model in options.models for gguf_type in options.types]
    print_table(rows, options.workloads)
    if options.json:
        options.json.write_text(json.dumps(rows))
    if options.plot:
        plot(rows, options.workloads, options.plot)


if __name__ == "__main__":
    main()
