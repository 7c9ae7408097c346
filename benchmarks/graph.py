"""What the graph itself costs, with an engine that costs nothing, beside the textbook graph."""

import argparse
import asyncio
import collections
import contextlib
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from benchmarks import free_engine
from benchmarks.load import fresh_words, ratios, run_clients, spread
from stopline.app.cli.local_ray import LOCAL_ENVIRONMENT, TRANSPORT
from tests.support.cluster import running_cluster
from tests.support.command import Command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOKENS = 100
PLACEMENTS = ("split", "colocated")
MODES = {
    "Serve's defaults": {},
    "stopline serve's transport": TRANSPORT,
    "high throughput": {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"},
}


def build_ours(placement: str) -> Any:
    """Stopline's own graph, MPI group included, with another program as the rank."""
    from ray import serve

    from stopline.app.graph import application as graph
    from stopline.deployments.engine import deployment
    from stopline.deployments.engine.mpi import group

    @serve.deployment(name="Engine")
    class FreeEngine(deployment.Engine.func_or_class):
        async def __init__(self, *arguments: Any) -> None:
            deployment.get_launcher = group.get_launcher = lambda _: free_engine
            await super().__init__(*arguments)

    with mock.patch.object(graph, "Engine", FreeEngine):
        return graph.build(
            {
                "model": MODEL,
                "device": "cpu",
                "max_batch_size": 640,
                "max_stage_replicas": 1,
                "placement": placement,
            }
        )


def build_textbook() -> Any:
    from benchmarks import textbook
    from stopline.deployments.messages.config import ModelConfig
    from stopline.deployments.model.tokenizer.loading import load_tokenizer

    return textbook.build(load_tokenizer(ModelConfig(model=MODEL)).backend_tokenizer)


def cpu_seconds() -> collections.Counter[str]:
    """Of every process of the cluster but the rank. The client is this process, and is left out too."""
    totals: collections.Counter[str] = collections.Counter()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if free_engine.__name__ not in command:
                role = re.search("Ingress|Preprocessor|Postprocessor|Engine|ProxyActor|haproxy", command[:80])
                totals[role[0] if role else "rest of Ray"] += sum(process.cpu_times()[:2])
    return totals


def measure_graph(url: str, stream_counts: list[int], repeats: int) -> dict[str, list[float]]:
    def ask(num_requests: int, num_clients: int, max_tokens: int) -> tuple[Any, float]:
        body = {"max_tokens": max_tokens, "stop": "\nUser:"}
        bodies = [{**body, "prompt": fresh_words(70)} for _ in range(num_requests)]
        return asyncio.run(run_clients(url, bodies, num_clients))

    def ask_alone() -> float:
        time.sleep(0.06)  # for the last request's calls to return
        return ask(1, 1, 1)[0][0].first_token_s

    def spend(*load: int) -> tuple[dict[str, float], Any]:
        """CPU seconds by process, beyond what an idle cluster uses in that time."""
        before = cpu_seconds()
        replies, seconds = ask(*load)
        return {role: s - idle[role] / 3 * seconds for role, s in (cpu_seconds() - before).items()}, replies

    ask(64, 16, 5)
    time.sleep(2)
    before = cpu_seconds()
    time.sleep(3)
    idle = cpu_seconds() - before

    figures = collections.defaultdict(list)
    for _ in range(repeats):
        figures["first token, ms"].append(statistics.median(ask_alone() for _ in range(15)) * 1e3)
        figures["CPU a request, ms"].append(sum(spend(128, 64, 1)[0].values()) / 128 * 1e3)
        for count in stream_counts:
            by_role, replies = spend(count, count, NUM_TOKENS)
            assert all(reply.text == " the" * NUM_TOKENS for reply in replies)
            total = count * NUM_TOKENS
            figures[f"CPU a token at {count} streams, µs"].append(sum(by_role.values()) / total * 1e6)
            figures[f"tokens a chunk at {count} streams"].append(
                total / sum(len(r.chunk_times) for r in replies)
            )
            if count == stream_counts[0]:
                for role, seconds in by_role.items():
                    figures[f"  {role}, µs"].append(seconds / total * 1e6)
    return dict(figures)


def measure_mode(
    variables: dict[str, str], graphs: list[str], repeats: int, many_streams: bool
) -> dict[str, dict[str, list[float]]]:
    """Runs in a fresh process, since Serve reads its mode when it is imported."""
    os.environ.update(LOCAL_ENVIRONMENT | variables)
    from ray import serve

    figures = {}
    with running_cluster(log_to_driver=False) as cluster:
        for name in graphs:
            serve.run(build_textbook() if name == "textbook" else build_ours(name))
            stream_counts = [64, 640] if many_streams and name != "textbook" else [64]
            figures[name] = measure_graph(f"{cluster.url}/v1/completions", stream_counts, repeats)
            cluster.clear()
    return figures


def time_start(placement: str) -> float:
    """From the command `stopline serve`, on the real engine, to its first answer."""
    flags = ["--model", MODEL, "--placement", placement]
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Command(Path(folder), flags)) as command:
        command.wait_to_print("Ctrl-C lets")
        asyncio.run(run_clients(f"{command.url}/v1/completions", [{"prompt": "Hi", "max_tokens": 1}], 1))
        seconds = time.monotonic() - started
        command.process.terminate()
        command.process.wait()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--starts", type=int, default=3, help="timed starts in each placement")
    parser.add_argument("--many-streams", action="store_true", help="also 640 streams at once")
    parser.add_argument("--step-ms", default="0", help="pace the engine; at 50, no two tokens share a chunk")
    options = parser.parse_args()
    os.environ[free_engine.STEP_VARIABLE] = options.step_ms
    few, many = "CPU a token at 64 streams, µs", "CPU a token at 640 streams, µs"

    def show(label: str, values: list[float], digits: int) -> None:
        print(f"  {label:<48}{spread(values, digits)}", flush=True)

    baseline = None
    for mode, variables in MODES.items():
        names = [*PLACEMENTS, *([] if baseline else ["textbook"])]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            graphs = process.submit(
                measure_mode, variables, names, options.repeats, options.many_streams
            ).result()
        baseline = baseline or graphs["textbook"][few]
        for name, figures in graphs.items():
            print(f"\n{name}, {mode}")
            for label, values in figures.items():
                show(label, values, 1)
            show("CPU a token over the textbook's on defaults", ratios(figures[few], baseline), 3)
            if many in figures:
                show("640 streams over 64", ratios(figures[many], figures[few]), 2)
        print(f"\ncolocated over split, {mode}")
        for label in ("first token, ms", "CPU a request, ms"):
            show(label.partition(",")[0], ratios(graphs["colocated"][label], graphs["split"][label]), 2)
    if options.starts:
        print("\nstopline serve, from the command to the first answer")
        split, colocated = zip(*([*map(time_start, PLACEMENTS)] for _ in range(options.starts)), strict=True)
        show("split, s", list(split), 1)
        show("colocated, s", list(colocated), 1)
        show("colocated over split", ratios(list(colocated), list(split)), 2)


if __name__ == "__main__":
    main()
