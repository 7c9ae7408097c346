"""Batches on a real server, through OpenAI's client and `stopline batch`.

python -m benchmarks.batches limits   memory, with a file of 200 MB and 50,000 lines
python -m benchmarks.batches kills    the ingress, an engine and then every process die
python -m benchmarks.batches speed    against the bare engine
python -m benchmarks.batches sharing  what interactive requests pay
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

import openai
import psutil

from benchmarks.load import fresh_words, open_session, stream
from benchmarks.servers import Command, Server, running, stopline
from stopline.app.api.openai.batches.work import MAX_LINES
from tests.support.batches import ENDED, line, parse
from tests.support.cluster import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = NEW_TOKENS = 32
_QUIET_S = 5  # for so long after the request that showed it ready, the server expects another


def make_lines(count: int, words: int, **fields: Any) -> bytes:
    body = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0} | fields
    return b"".join(line(str(number), prompt=fresh_words(words), **body) for number in range(count))


def submit(client: openai.OpenAI, path: Path) -> Any:
    file = client.files.create(file=path, purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")


def follow(client: openai.OpenAI, batch: Any, num_completed: float = float("inf")) -> Any:
    while batch.status not in ENDED and batch.request_counts.completed < num_completed:
        time.sleep(0.2)
        with suppress(openai.APIConnectionError, openai.InternalServerError):
            batch = client.batches.retrieve(batch.id)
    return batch


def check(client: openai.OpenAI, batch: Any, count: int) -> None:
    batch = follow(client, batch)
    files = (
        client.files.content(each).content for each in (batch.output_file_id, batch.error_file_id) if each
    )
    found = Counter(each["custom_id"] for data in files for each in parse(data))
    assert found == Counter(map(str, range(count))), "a custom_id has no result, or several"
    print(f"{batch.status}, with one result for each custom_id: {batch.request_counts}")


def find(server: Server, title: str) -> psutil.Process:
    family = server.process.children(recursive=True)
    return next(each for each in family if each.status() != "zombie" and title in "".join(each.cmdline()[:1]))


@contextmanager
def watching_memory(server: Server) -> Iterator[None]:
    """Shared memory is Ray's object store, whose size is fixed at the start."""
    watched, has_ended = {title: find(server, title) for title in ("Ingress", "Proxy", "StoreActor")}, Event()
    samples: dict[str, list[Any]] = {title: [] for title in watched}

    def watch() -> None:
        while not has_ended.wait(0.02):
            for title, process in watched.items():
                samples[title].append(process.memory_info())

    Thread(target=watch, daemon=True).start()
    yield
    has_ended.set()
    for title, seen in samples.items():
        own, shared = [each.rss - each.shared for each in seen], [each.shared for each in seen]
        own_mib, shared_mib = ((max(each) - each[0]) >> 20 for each in (own, shared))
        print(f"{title} grew by at most {own_mib} MiB of its own, and {shared_mib} MiB shared")


def simulating(folder: Path) -> Command:
    flags = "--engine", "simulated", "--simulated-profile", '{"base_ms": 20}', "--max-batch-size", "16"
    return stopline(MODEL, *flags, "--store-url", f"sqlite:///{folder}/store.db")


def limits(folder: Path) -> None:
    """The batch is cancelled at its first result, so most lines come back in the error file."""
    text = fresh_words(800)[:3880]
    with (path := folder / "large.jsonl").open("wb") as file:
        file.writelines(line(str(n), prompt=f"{n} {text}", max_tokens=2) for n in range(MAX_LINES))
    with running(simulating(folder), MODEL) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        client.batches.list()
        with watching_memory(server):
            began_at = time.monotonic()
            batch = follow(client, submit(client, path), 1)
            print(f"{path.stat().st_size / 1e6:.0f} MB: first result in {time.monotonic() - began_at:.0f} s")
            check(client, client.batches.cancel(batch.id), MAX_LINES)
            with client.files.with_streaming_response.content(batch.input_file_id) as response:
                assert sum(map(len, response.iter_bytes())) == path.stat().st_size


def kills(folder: Path) -> None:
    command, port = simulating(folder), free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    (path := folder / "in.jsonl").write_bytes(make_lines(600, PROMPT_TOKENS))
    with running(command, MODEL, port=port) as server:
        batch = submit(client, path)
        for title in ("Ingress", "Engine", None):
            batch = follow(client, batch, batch.request_counts.completed + 100)
            print(f"Killing {title or 'every process'} at {batch.request_counts.completed} lines")
            family = [server.process, *server.process.children(recursive=True)]
            for process in [find(server, title)] if title else family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    with running(command, MODEL, port=port):
        check(client, batch, 600)


async def run_bare(prompts: list[str]) -> float:
    """The seconds that the backend takes by itself, in this process."""
    from transformers import AutoTokenizer

    from benchmarks.engine import generate
    from stopline.deployments.engine.pytorch.backend import PyTorchBackend
    from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
    from stopline.deployments.engine.pytorch.runner import load_model
    from stopline.deployments.messages.config import ModelConfig

    engine = PyTorchConfig(engine="pytorch", device="cpu")
    spec = PyTorchSpec(model=ModelConfig(model=MODEL), engine=engine, max_seq_len=2048, link_path="")
    backend, encode = PyTorchBackend(load_model(spec), spec), AutoTokenizer.from_pretrained(MODEL).encode
    await generate(backend, [encode("Hello")], 2)
    return (await generate(backend, list(map(encode, prompts)), NEW_TOKENS))[0]


async def time_first_tokens(url: str, count: int) -> list[float]:
    waits_s, chance = [], random.Random(0)
    async with open_session() as session:
        for _ in range(count):
            await asyncio.sleep(chance.uniform(0.1, 0.3))
            body = {"prompt": fresh_words(64), "max_tokens": 2, "ignore_eos": True}
            waits_s.append((await stream(session, f"{url}/v1/completions", body)).first_token_s)
    return waits_s


def time_command(path: Path, url: str) -> float:
    began_at, files = time.perf_counter(), (str(path), str(path.with_name("out.jsonl")))
    subprocess.run([sys.executable, "-m", "stopline.app.cli", "batch", *files, "--url", url], check=True)
    return time.perf_counter() - began_at


def speed(folder: Path) -> None:
    (path := folder / "in.jsonl").write_bytes(data := make_lines(128, PROMPT_TOKENS))
    bare_s = asyncio.run(run_bare([each["body"]["prompt"] for each in parse(data)]))
    with running(stopline(MODEL, "--store-url", f"sqlite:///{folder}/store.db"), MODEL) as server:
        time.sleep(_QUIET_S)
        whole_s, start_s = (time_command(path, server.url) for _ in range(2))  # the second has nothing to do
        print(f"Bare {bare_s:.1f} s; `stopline batch` {whole_s:.1f} s, of which {start_s:.1f} s to start")
        print(f"Its share of the bare engine's throughput: {bare_s / (whole_s - start_s):.2f}")


def sharing(folder: Path) -> None:
    (path := folder / "in.jsonl").write_bytes(make_lines(2000, PROMPT_TOKENS))
    with running(stopline(MODEL, "--store-url", f"sqlite:///{folder}/store.db"), MODEL) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        client.batches.list()
        usual = asyncio.run(time_first_tokens(server.url, 15))
        batch = submit(client, path)
        beside = asyncio.run(time_first_tokens(server.url, 33))[3:]
        client.batches.cancel(batch.id)
        num_done = follow(client, batch).request_counts.completed
        usual += asyncio.run(time_first_tokens(server.url, 15))
        for average in (statistics.mean, statistics.median):
            slowed, plain = average(beside), average(usual)
            print(f"First token's {average.__name__}: {1000 * plain:.0f} ms, x{slowed / plain:.2f} with it")
        print(f"The batch ended {num_done} lines meanwhile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {each.__name__: each for each in (limits, kills, speed, sharing)}
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().part](Path(folder))


if __name__ == "__main__":
    main()
