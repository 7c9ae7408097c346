"""Starts Stopline or a peer as its users would, on loopback, and stops it again."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.support.cluster import free_port
from tests.support.waiting import wait_for

Command = Callable[[int], list[str]]  # from the port

MAX_CLIENTS = 16
CONTEXT_TOKENS = 2304


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    start_s: float  # until its first answer


def stopline(model: str, *flags: str) -> Command:
    program = [sys.executable, "-m", "stopline.app.cli", "serve", "--model", model, *flags]
    return lambda port: [*program, "--port", str(port), "--grpc-port", str(free_port())]


def llama_server(
    program: str, gguf: str, *flags: str, num_slots: int = MAX_CLIENTS, slot_tokens: int = CONTEXT_TOKENS
) -> Command:
    threads = str(psutil.cpu_count(logical=False))
    sizes = ["--parallel", str(num_slots), "--ctx-size", str(num_slots * slot_tokens), *flags]
    return lambda port: [program, "--model", gguf, "--threads", threads, *sizes, "--port", str(port)]


def transformers_serve(model: str) -> Command:
    program = [str(Path(sys.executable).with_name("transformers")), "serve", model, "--continuous-batching"]
    return lambda port: [*program, "--device", "cpu", "--dtype", "float32", "--port", str(port)]


@contextlib.contextmanager
def running(
    command: Command,
    model: str,
    key: str = "none",
    path: str = "/v1/chat/completions",
    port: int = 0,
    **fields: object,
) -> Iterator[Server]:
    """Waits until it answers a short chat, or else `fields` sent to `path`."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    hello = {
        "model": model,
        **(fields or {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}),
    }

    def answers() -> bool:
        if process.poll() is not None:
            log.seek(0)
            raise SystemExit(f"{command(port)[0]} exited:\n{log.read()[-3000:]}")
        with contextlib.suppress(httpx.TransportError):
            return client.post(url + path, json=hello, headers={"x-api-key": key}).is_success
        return False

    with tempfile.TemporaryFile("w+") as log, httpx.Client(timeout=300) as client:
        started = time.perf_counter()
        process = subprocess.Popen(command(port), stdout=log, stderr=log, start_new_session=True)
        try:
            wait_for(answers, 600, "the first answer")
            yield Server(url, psutil.Process(process.pid), time.perf_counter() - started)
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


@contextlib.contextmanager
def paused(server: Server) -> Iterator[None]:
    """Not even its idle work runs meanwhile."""
    family = [server.process, *server.process.children(recursive=True)]

    def tell(number: signal.Signals) -> None:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    tell(signal.SIGSTOP)
    try:
        yield
    finally:
        tell(signal.SIGCONT)
        time.sleep(0.5)  # for its timers to catch up


def read_metrics(url: str) -> dict[str, float]:
    """Stopline's metrics, summed over replicas. A histogram's buckets are named `name_bucket:bound`."""
    from prometheus_client.parser import text_string_to_metric_families

    totals: dict[str, float] = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60).text):
        for sample in family.samples:
            name = f"{sample.name}:{float(sample.labels['le'])}" if "le" in sample.labels else sample.name
            totals[name] = totals.get(name, 0) + sample.value
    return totals
