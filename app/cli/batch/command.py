"""`stopline batch`: runs a file against a URL, or against a server that it starts for that alone."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, aclosing, closing
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from stopline.app.batch.index import BatchFileError, LineIndex
from stopline.app.batch.lines import ENDPOINTS
from stopline.app.batch.results import refuse_line
from stopline.app.batch.runner import LineRunner, choose_max_open
from stopline.app.cli.batch.output import ResultFiles
from stopline.app.cli.batch.remote import connect_to
from stopline.app.cli.local_ray import DEFAULTS
from stopline.app.cli.serve.addresses import Addresses
from stopline.app.cli.serve.command import owned_resources, start_server
from stopline.app.cli.serve.console import Console
from stopline.app.graph.settings import API_KEY_VARIABLE, Settings, read_api_key
from stopline.deployments.messages.errors import StartupError

SOME_FAILED = 3  # the exit status of a run that reached the end, with lines in its error file
DEFAULT_CONCURRENCY = 512  # at a URL: twice a GPU's batch
_MAX_LINE_BYTES = 2**27  # the server has its own limit, which is usually far lower


class BatchPaths(NamedTuple):
    input: Path
    output: Path
    errors: Path

    @classmethod
    def choose(cls, given: str, output: str, errors: str | None) -> "BatchPaths":
        beside = f"{output.removesuffix('.jsonl')}.errors.jsonl"
        paths = cls(Path(given), Path(output), Path(errors or beside))
        if len({path.resolve() for path in paths}) < len(paths):
            raise StartupError("the input, the output and the error file must be three different files")
        if special := next((path for path in paths if path.exists() and not path.is_file()), None):
            raise StartupError(f"{special} is not a regular file, which is needed to sort lines and go on")
        return paths


def batch(
    paths: BatchPaths, url: str | None, args: Mapping[str, Any], concurrency: int | None, verbose: bool
) -> int:
    """Raises `StartupError`. What has been written stays, however it ends."""
    if url is not None and args:
        raise StartupError(
            f"--{min(args).replace('_', '-')} is for a server of its own; leave it out, or --url"
        )
    settings = Settings.parse({**DEFAULTS, "store_url": "none", **args})
    console = Console(verbose)
    try:
        with owned_resources() as resources:
            index, files = _open(paths, resources)
            if files.num_answered:
                console.step(f"Going on: {files.num_answered} of {index.num_lines} lines are answered")
            if files.num_answered + index.num_faulty == index.num_lines:
                _write_faults(index, files)
            else:
                url, max_open = _start(settings, console, resources) if url is None else (url, 0)
                asyncio.run(_run(index, files, url, concurrency or max_open or DEFAULT_CONCURRENCY, console))
    except BatchFileError as error:
        raise StartupError(f"{paths.input} {error}") from None
    except OSError as error:
        raise StartupError(f"{error.filename or paths.output}: {error.strerror}") from None
    failures = f"; {files.num_failed} failed: see {paths.errors}" if files.num_failed else ""
    console.step(f"{files.num_answered} of {index.num_lines} lines are answered in {paths.output}{failures}")
    return SOME_FAILED if failures else 0


def _open(paths: BatchPaths, resources: ExitStack) -> tuple[LineIndex, ResultFiles]:
    file = resources.enter_context(paths.input.open("rb"))
    index = resources.enter_context(closing(LineIndex(file, ENDPOINTS, _MAX_LINE_BYTES)))
    index.scan()
    files = resources.enter_context(ResultFiles(paths.output, paths.errors))
    files.resume(index)
    return index, files


def _write_faults(index: LineIndex, files: ResultFiles) -> None:
    while lines := index.take():
        for line in lines:
            assert line.fault
            files.write(refuse_line(line, line.fault))


def _start(settings: Settings, console: Console, resources: ExitStack) -> tuple[str, int]:
    """Returns its URL, and how many lines keep it busy. Other users of this machine cannot call it."""
    os.environ[API_KEY_VARIABLE] = read_api_key() or secrets.token_hex(32)
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as grpc:
        addresses = Addresses("127.0.0.1", http.getsockname()[1], grpc.getsockname()[1])
    server = start_server(settings, addresses, console, resources)
    return addresses.url, choose_max_open(model.settings for model in server.models)


async def _run(index: LineIndex, files: ResultFiles, url: str, max_open: int, console: Console) -> None:
    began_at, num_before, num_tokens = time.monotonic(), files.num_answered + index.num_faulty, 0

    def describe() -> str:
        num_done, seconds = files.num_answered + files.num_failed, time.monotonic() - began_at
        text = f"{num_done} of {index.num_lines} lines, {files.num_failed} failed"
        if num_done <= num_before:
            return text
        left = timedelta(seconds=round((index.num_lines - num_done) * seconds / (num_done - num_before)))
        return f"{text}, {num_tokens / seconds:.0f} new tokens/s, {left} left"

    async with (
        connect_to(url, read_api_key()) as target,
        aclosing(LineRunner(index, target, max_open).run()) as results,
    ):
        async for result in results:
            if result is None:
                console.show_progress(describe())
            else:
                files.write(result)
                num_tokens += result.tokens.output
    console.step(describe().removesuffix(", 0:00:00 left"))
