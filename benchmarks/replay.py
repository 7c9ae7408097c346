"""Plays a Mooncake trace to a live server with aiperf, and sets the result beside the simulator's.

The simulator gets the step model that the live groups have fitted to themselves, as with `plan --like`.
"""

import argparse
import gzip
import itertools
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.servers import running, stopline
from stopline.app.graph.settings import Settings
from stopline.app.simulation.replay import simulate
from stopline.deployments.fleet.traces.reading import read_trace

TRACE_BLOCK = 512
TARGETS = {"first_token_target_s": 4, "token_target_s": 0.05}


def write_slice(args: argparse.Namespace, path: Path) -> None:
    """Shorter by `--shrink`, with the same prefixes, so that a small model or machine can take it."""
    block = TRACE_BLOCK // args.shrink
    with gzip.open(args.trace, "rt") as lines, path.open("w") as out:
        rows = (row for row in map(json.loads, lines) if row["input_length"] <= args.longest)
        for row in itertools.islice(rows, args.requests):
            last = max(1, (row["input_length"] - 1) % TRACE_BLOCK // args.shrink)
            row["input_length"] = (len(row["hash_ids"]) - 1) * block + last
            row["output_length"] = max(2, row["output_length"] // args.shrink)
            row["timestamp"] = round(row["timestamp"] / args.speed)
            print(json.dumps(row), file=out)


def run_aiperf(args: argparse.Namespace, url: str, trace: Path) -> list[dict[str, Any]]:
    """Each request's metrics."""
    flags = {
        "model": args.model,
        "url": url,
        "endpoint-type": "completions",
        "input-file": trace,
        "custom-dataset-type": "mooncake_trace",
        "isl-block-size": TRACE_BLOCK // args.shrink,
        "extra-inputs": "ignore_eos:true",
        "artifact-dir": trace.parent,
        "workers-max": 1,
        "record-processors": 1,
        "ui-type": "none",
    }
    switches = [
        "streaming",
        "fixed-schedule",
        "use-server-token-count",
        "no-gpu-telemetry",
        "no-server-metrics",
    ]
    words = [*(f"--{name}={value}" for name, value in flags.items()), *(f"--{name}" for name in switches)]
    done = subprocess.run([args.aiperf, "profile", *words], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit((done.stdout + done.stderr)[-3000:])
    records = map(json.loads, (trace.parent / "profile_export.jsonl").read_text().splitlines())
    return [{name: each["value"] for name, each in record["metrics"].items()} for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to `stopline serve`.")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--aiperf", default="aiperf")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--speed", type=float, default=1)
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--longest", type=int, default=10**9, help="leave out longer prompts")
    parser.add_argument("--max-batch-size", type=int, default=256)
    parser.add_argument("--max-batch-tokens", type=int, default=8192)
    args, flags = parser.parse_known_args()
    sizes = {"max_batch_size": args.max_batch_size, "max_batch_tokens": args.max_batch_tokens}
    settings = {"min_replicas": args.groups, **sizes, **TARGETS}
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        write_slice(args, path := Path(folder, "trace.jsonl"))
        with running(stopline(args.model, *flags), args.model) as server:
            records = run_aiperf(args, server.url, path)
            status = httpx.get(f"{server.url}/admin/status", timeout=30).json()
        block = {"block_size": TRACE_BLOCK // args.shrink}
        path.write_text(
            "".join(json.dumps(json.loads(x) | block) + "\n" for x in path.read_text().splitlines())
        )
        trace = read_trace(path, args.requests)
    groups = status["models"][0]["groups"]
    profile = {name: median(each["step_model"][name] for each in groups) for name in groups[0]["step_model"]}
    profile["kv_tokens"] = groups[0]["kv_tokens"]
    outcome = simulate(trace, Settings.parse(settings | {"simulated_profile": profile}))
    served = [each for each in records if "time_to_first_token" in each]
    cached = sum(each.get("usage_prompt_cache_read_tokens", 0) for each in served)
    live = cached / sum(each["usage_prompt_tokens"] for each in served)
    first_s = median(each["time_to_first_token"] for each in served) / 1000
    print(f"fitted: {profile}")
    print(f"live, {len(served)} answers: {live:.1%} cached, median first token {first_s:.3f} s")
    print(f"simulated: {outcome.cached:.1%} cached, median first token {median(outcome.first_token_s):.3f} s")


if __name__ == "__main__":
    main()
