"""Stopline beside llama-server, through HTTP, on the same weights and workload.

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
from benchmarks.load import Reply, fresh_words, ratios, run_clients, spread
from benchmarks.machine import measure_cpu_bandwidth, measure_cpu_peak, measure_matmul
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.files.locating import locate, read_json

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
QUANTIZATIONS = {"F16": "none", "Q8_0": "int8", "Q4_0": "int4"}  # ours that is held against each GGUF type
WORKLOADS = ("1 client", "16 clients", "2,000-token prompt")

_PROMPT_TOKENS, _NEW_TOKENS = 70, 64
_MATMUL_ROWS = (16, 256)  # a step of 16 clients, and one of a prompt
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


def measure(url: str, model: str, workload: str) -> Round:
    if workload == "1 client":
        replies, seconds = ask(url, model, 1, 2, (_PROMPT_TOKENS, _NEW_TOKENS))
        num_tokens = count(replies, "completion")
        decoding_s = seconds - sum(reply.first_token_s for reply in replies)
        return {workload: num_tokens / seconds, "decoding": (num_tokens - len(replies)) / decoding_s}
    if workload == "16 clients":
        replies, seconds = ask(url, model, 16, 16, (_PROMPT_TOKENS, _NEW_TOKENS))
        return {workload: count(replies, "completion") / seconds}
    replies, seconds = ask(url, model, 1, 1, (2000, 1))
    return {workload: count(replies, "prompt") / seconds}


def measure_machine(config: dict[str, Any], gguf: Path, quantization: str) -> Round:
    """For a dense model: the tokens a second that memory allows, and the matmul's share of the peak."""
    if "num_experts_per_tok" in config:
        return {}
    limits = {"decoding": measure_cpu_bandwidth() / gguf.stat().st_size}  # our weights are as large
    shape = 2 * config["intermediate_size"], config["hidden_size"]
    for num_rows in _MATMUL_ROWS if quantization == "none" else ():
        limits[f"{num_rows} rows"] = measure_matmul(shape, num_rows) / measure_cpu_peak()
    return limits


def compare(model: str, gguf_type: str, options: argparse.Namespace) -> dict[str, Any]:
    """The servers take turns at each workload, since a machine's speed drifts. Each has it to itself."""
    name, quantization = model.rpartition("/")[2], QUANTIZATIONS[gguf_type]
    gguf = find_gguf(options.ggufs, model, gguf_type)
    config = read_json(locate(ModelConfig(model=model), weights=False) / "config.json")
    label = f"{name}, {'16-bit' if quantization == 'none' else quantization} over {gguf_type}"
    row: dict[str, Any] = {"label": label, "ours": [], "theirs": [], "limits": []}
    with (
        servers.running(servers.stopline(model, "--quantization", quantization), model) as ours,
        servers.running(servers.llama_server(options.llama_server, str(gguf)), model) as theirs,
    ):
        for server in (ours, theirs):
            ask(server.url, model, 4, 4, (_OVERHEAD_TOKENS + 4, 8))  # warms up
        for _ in range(options.rounds):
            our_round, their_round = {}, {}
            with servers.paused(ours):
                row["limits"].append(measure_machine(config, gguf, quantization))
            for workload in options.workloads:
                with servers.paused(ours):
                    their_round |= measure(theirs.url, model, workload)
                with servers.paused(theirs):
                    our_round |= measure(ours.url, model, workload)
            row["ours"].append(our_round)
            row["theirs"].append(their_round)
            figures = "; ".join(
                f"{key} {rate:.0f}, {their_round[key]:.0f}" for key, rate in our_round.items()
            )
            print(f"{label}: {figures}", flush=True)
    return row


def column(row: dict[str, Any], side: str, key: str) -> list[float]:
    return [each[key] for each in row[side]]


def speedups(row: dict[str, Any], workload: str) -> list[float]:
    return ratios(column(row, "ours", workload), column(row, "theirs", workload))


def print_table(rows: list[dict[str, Any]], workloads: Sequence[str]) -> None:
    print("\nTokens a second: ours over theirs, as the median and range, then ours and theirs.\n")
    headings = ["", *workloads, "One client's share of the bandwidth", "The matmul's share of the peak"]
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    for row in rows:
        cells = [row["label"]]
        for workload in workloads:
            ours, theirs = (statistics.median(column(row, side, workload)) for side in ("ours", "theirs"))
            cells.append(f"{spread(speedups(row, workload))}; {ours:.0f}, {theirs:.0f}")
        limits = {key: column(row, "limits", key) for key in row["limits"][0]}
        most = limits.pop("decoding", None)
        sides = ("ours", "theirs") if most and "1 client" in workloads else ()
        shares = (ratios(column(row, side, "decoding"), most) for side in sides)
        cells.append(", ".join(f"{statistics.median(each):.0%}" for each in shares))
        cells.append(", ".join(f"{statistics.median(each):.0%} at {key}" for key, each in limits.items()))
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
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS[:2])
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
