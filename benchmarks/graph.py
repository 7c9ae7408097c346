"""What the way to the engine costs: CPU outside the simulated ranks, beside Dynamo's front end."""

import argparse
import asyncio
import collections
import contextlib
import json
import re
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.load import fresh_words, ratios, run_clients, spread
from benchmarks.servers import Command, Server, running, stopline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP_MS = 50
NUM_STREAMS = 64
SERVE_RUN_PORT = 8000  # it has no flag for another

Figures = dict[str, list[float]]

_ENGINES = re.compile(r"engine\.simulated|dynamo\.mocker")
_ROLES = re.compile(
    r"Ingress|Preprocessor|Postprocessor|Engine|Proxy|Controller|Coordinator|frontend|raylet|gcs"
)


def make_settings(step_ms: float, num_replicas: int) -> dict[str, object]:
    counts = dict.fromkeys(["min_replicas", "min_stage_replicas", "max_stage_replicas"], num_replicas)
    profile = json.dumps({"base_ms": step_ms})
    return {"engine": "simulated", "simulated_profile": profile, "max_batch_size": 2048, **counts}


def stopline_serve(settings: dict[str, object]) -> Command:
    return stopline(MODEL, *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()))


def serve_run(settings: dict[str, object]) -> Command:
    program = [str(Path(sys.executable).with_name("serve")), "run", "app:build", f"model={MODEL}"]
    arguments = [f"{name}={value}" for name, value in settings.items()]
    return lambda _: [*program, *arguments]


def dynamo(python: str, folder: str, step_ms: float) -> Command:
    """Its front end, and a mock worker at about that step."""
    variables = [f"DYN_FILE_KV={folder}", "DYN_TCP_RESPONSE_STREAM_HOST=lo", "DYN_TCP_RPC_HOST=127.0.0.1"]
    planes = "--discovery-backend file --request-plane tcp --event-plane zmq"
    speed = 0.15 * STEP_MS / step_ms if step_ms else 1000
    run = f"{shlex.quote(python)} -m dynamo"
    worker = f"{run}.mocker {planes} --model-path {MODEL} --model-name {MODEL} --speedup-ratio {speed}"
    front = f"{run}.frontend {planes} --http-host 127.0.0.1 --http-port"
    return lambda port: [
        "env",
        *variables,
        "bash",
        "-c",
        f"trap 'kill 0' TERM; {worker} & {front} {port} & wait",
    ]


def cpu_seconds(server: Server) -> collections.Counter[str]:
    """Of all its processes but the engines' own, by role."""
    totals: collections.Counter[str] = collections.Counter()
    for process in [server.process, *server.process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline()) if process.name() != "bash" else ""
            if not _ENGINES.search(command):
                role = _ROLES.search(command if "dynamo" in command else command.split("--")[0])
                totals[role[0] if role else "the rest"] += sum(process.cpu_times()[:2])
    return totals


class Meter:
    """Counts a server's CPU beyond what it uses when idle."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.ask(4 * NUM_STREAMS, NUM_STREAMS, 4)
        self.idle: dict[str, float] = collections.defaultdict(float)
        time.sleep(2)
        self.idle |= {role: spent / 6 for role, spent in self.spend(lambda: time.sleep(6)).items()}

    def spend(self, work: Callable[[], object]) -> dict[str, float]:
        before, started_at = cpu_seconds(self._server), time.perf_counter()
        work()
        time.sleep(0.3)  # for the logs and metrics that it caused
        after, elapsed_s = cpu_seconds(self._server), time.perf_counter() - started_at
        return {role: after[role] - before[role] - self.idle[role] * elapsed_s for role in after}

    def ask(self, num_requests: int, num_clients: int, num_tokens: int) -> list[float]:
        """Each request's wait for its first token."""
        body = {"model": MODEL, "max_tokens": num_tokens, "ignore_eos": True, "stop": ["never said"]}
        bodies = [
            {**body, "messages": [{"role": "user", "content": fresh_words(70)}]} for _ in range(num_requests)
        ]
        replies, _ = asyncio.run(run_clients(f"{self._server.url}/v1/chat/completions", bodies, num_clients))
        assert all(reply.finish_reason == "length" for reply in replies)
        return [reply.first_token_s for reply in replies if reply.chunk_times]


def measure_cpu(server: Server, stream_counts: list[int], repeats: int) -> Figures:
    meter, figures = Meter(server), collections.defaultdict(list)

    def note(name: str, by_role: dict[str, float], scale: float) -> None:
        figures[name].append(sum(by_role.values()) * scale)
        for role, spent in by_role.items():
            figures[f"  {name}: {role}"].append(spent * scale)

    note("idle, cores", meter.idle, 1)
    for count in stream_counts * repeats:
        num_requests, num_tokens = max(count, 640), max(30, 9600 // count)
        short = meter.spend(lambda: meter.ask(num_requests, count, 1))  # noqa: B023
        long = meter.spend(lambda: meter.ask(count, count, 1 + num_tokens))  # noqa: B023
        note(f"ms a request at {count} streams", short, 1e3 / num_requests)
        further = {role: spent - short.get(role, 0) * count / num_requests for role, spent in long.items()}
        note(f"µs a token at {count} streams", further, 1e6 / (count * num_tokens))
    return figures


def measure_first_token(server: Server, repeats: int) -> Figures:
    meter = Meter(server)
    waits = [statistics.median(meter.ask(50, 1, 2)) * 1e3 for _ in range(repeats)]
    return {"ms to a lone client's first token": waits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamo", metavar="PYTHON", help="of an environment with ai-dynamo 1.4.2")
    parser.add_argument("--servers", nargs="*", default=["stopline serve", "serve run"])
    parser.add_argument("--streams", type=int, nargs="+", default=[NUM_STREAMS])
    parser.add_argument("--replicas", type=int, nargs="+", default=[1], help="of each stage")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--first-token", action="store_true", help="time that, on an engine that takes none")
    parser.add_argument("--by-process", action="store_true")
    options = parser.parse_args()
    step_ms = 0 if options.first_token else STEP_MS
    ours = {"stopline serve": stopline_serve, "serve run": serve_run}

    with tempfile.TemporaryDirectory() as folder:
        commands = {"Dynamo": dynamo(options.dynamo, folder, step_ms)} if options.dynamo else {}
        for name in options.servers:
            for count in options.replicas:
                commands[f"{name}, {count} of each stage"] = ours[name](make_settings(step_ms, count))
        baseline: Figures = {}
        for name, command in commands.items():
            with running(command, MODEL, port=SERVE_RUN_PORT) as server:
                if options.first_token:
                    figures = measure_first_token(server, options.repeats)
                else:
                    figures = measure_cpu(server, options.streams, options.repeats)
            print(f"{name}: answers {server.start_s:.0f} s after its start")
            for figure, values in figures.items():
                if not figure.startswith(" "):
                    theirs = baseline.setdefault(figure, values)
                    ratio = "" if theirs is values or not all(theirs) else spread(ratios(values, theirs), 1)
                    print(
                        f"  {figure:44} {spread(values):28} {ratio and f'{ratio} times the first'}",
                        flush=True,
                    )
                elif options.by_process:
                    print(f"      {figure.rpartition(': ')[2]:40} {statistics.median(values):.2f}")


if __name__ == "__main__":
    main()
