"""Changes a running `stopline serve` under load, with simulated groups. Exits 1 at a broken promise.

With --no-spare the one group reserves every core, as it would the only GPU.
"""

import argparse
import asyncio
import collections
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import yaml

from benchmarks.servers import running
from tests.support.cluster import free_port
from tests.support.reciter import write_reciter

Json = dict[str, Any]

STOPLINE = (sys.executable, "-m", "stopline.app.cli")
PROFILE = {"base_ms": 30}
ANSWER_TOKENS, LONG_ANSWER_TOKENS = 40, 2000


class ApplyCheck:
    def __init__(self, url: str, file: Path, config: Json, session: aiohttp.ClientSession) -> None:
        self.url, self.file, self.config, self.session = url, file, config, session
        self.failures: list[str] = []
        self.broken: list[str] = []
        self.waits: collections.defaultdict[str, list[float]] = collections.defaultdict(list)
        self.num_answered = 0
        self.has_spare = "cpus_per_rank" not in config["models"][0]

    async def keep_asking(self, model: str) -> None:
        for number in itertools.count():
            body = {"model": model, "prompt": "1 " * random.randrange(1, 99), "stream": number % 2 == 0}
            body |= {"max_tokens": ANSWER_TOKENS, "ignore_eos": True}
            began_at = time.monotonic()
            try:
                async with self.session.post(f"{self.url}/v1/completions", json=body) as reply:
                    if '"finish_reason":"length"' not in (text := await reply.text()):
                        self.failures.append(f"{model}: {reply.status} {text[-200:]}")
                        await asyncio.sleep(0.5)
            except aiohttp.ClientError as error:
                self.failures.append(f"{model}: {error!r}")
            self.waits[model].append(time.monotonic() - began_at)
            self.num_answered += 1

    async def post(self, path: str, **body: object) -> tuple[int, str]:
        async with self.session.post(self.url + path, json=body) as reply:
            return reply.status, await reply.text()

    async def list_models(self) -> list[Json]:
        async with self.session.get(f"{self.url}/admin/status") as reply:
            return (await reply.json())["models"]

    async def list_group_ids(self) -> set[str]:
        """Of those that are leaving too."""
        return {each["id"] for model in await self.list_models() for each in model["groups"]}

    async def groups(self) -> dict[str, set[str]]:
        models = await self.list_models()
        return {m["name"]: {each["id"] for each in m["groups"] if each["state"] == "serving"} for m in models}

    async def run(self, *arguments: str) -> tuple[int | None, str]:
        pipe, merged = asyncio.subprocess.PIPE, asyncio.subprocess.STDOUT
        command = await asyncio.create_subprocess_exec(
            *STOPLINE, *arguments, self.url, stdout=pipe, stderr=merged
        )
        output = (await command.communicate())[0].decode()
        print("".join(f"    | {line}\n" for line in output.splitlines()), end="", flush=True)
        return command.returncode, output

    async def apply(self, *flags: str, **changes: Json | None) -> tuple[int | None, str]:
        """Changes, adds or with None removes the named entries. The file keeps only what succeeds."""
        entries = {each["served_model_names"]: each for each in self.config["models"]}
        for name, change in changes.items():
            entries[name] = change is not None and entries.get(name, {"served_model_names": name}) | change
        config = self.config | {"models": list(filter(None, entries.values()))}
        self.file.write_text(yaml.safe_dump(config))
        status, output = await self.run("apply", *flags, str(self.file))
        if status == 0 and not flags:
            self.config = config
        return status, output

    def expect(self, holds: object, promise: str) -> None:
        print(f"    {'ok    ' if holds else 'BROKEN'} {promise}", flush=True)
        self.broken += [] if holds else [promise]


async def in_place(check: ApplyCheck) -> None:
    before = await check.groups()
    change = {"max_n": 2, "default_stop": "never said", "token_target_s": 0.03, "max_open_requests": 99}
    _, output = await check.apply("--dry-run", main=change | {"max_batch_size": 8})
    check.expect("rolls" in output and "max_n" in output, "a dry run names the changes and the restart")
    check.expect(
        (await check.post("/v1/completions", prompt="1", n=3, max_tokens=1))[0] == 200, "and makes none"
    )
    await check.apply(main=change)
    check.expect((await check.post("/v1/completions", prompt="1", n=3))[0] == 400, "a new limit holds")
    check.expect(await check.groups() == before, "no group restarted")


async def wrong_files(check: ApplyCheck) -> None:
    before = await check.groups()
    for wrong in ({"main": {"max_replica": 2}}, {"main": {"max_n": 9}, "typo": {"model": "/no/such/folder"}}):
        check.expect((await check.apply(**wrong))[0] == 1, "a wrong file is refused")
    is_limited = (await check.post("/v1/completions", prompt="1", n=3))[0] == 400
    check.expect(is_limited and await check.groups() == before, "and changes nothing")


async def scaling(check: ApplyCheck) -> None:
    before = await check.groups()
    await check.apply(main={"min_replicas": len(before["main"]) + 1})
    deadline = time.monotonic() + 90
    while (after := await check.groups())["main"] == before["main"] and time.monotonic() < deadline:
        await asyncio.sleep(0.5)
    check.expect(after["main"] > before["main"], "a group is added beside those that run")


async def adding(check: ApplyCheck) -> None:
    before = await check.groups()
    await check.apply(other={"min_replicas": 1})
    check.expect(
        (await check.post("/v1/completions", model="other", prompt="1"))[0] == 200, "the new model answers"
    )
    check.expect((await check.groups())["main"] == before["main"], "the first was not touched")


async def rolling(check: ApplyCheck) -> None:
    before = await check.groups()
    long = {"model": "main", "prompt": "1", "max_tokens": LONG_ANSWER_TOKENS, "ignore_eos": True, "seed": 1}
    answering = asyncio.create_task(check.post("/v1/completions", **long))
    applying = asyncio.create_task(check.apply(main={"max_batch_size": 32}))
    while not applying.done() and await check.list_group_ids() & before["main"]:
        await asyncio.sleep(0.5)
    if check.has_spare:
        check.expect(not answering.done(), "the old groups were gone while a long answer went on")
    usage = json.loads((await answering)[1]).get("usage", {})
    check.expect(usage.get("completion_tokens") == LONG_ANSWER_TOKENS, "that answer is whole")
    (status, _), after = await applying, await check.groups()
    is_replaced = len(after["main"]) == len(before["main"]) and not after["main"] & before["main"]
    check.expect(status == 0 and is_replaced, "every group of the model was replaced")
    check.expect(after.get("other") == before.get("other"), "no other model's was")


async def failing(check: ApplyCheck) -> None:
    before = await check.groups()
    corrupt = {
        "engine": "pytorch",
        "simulated_profile": "llama-8b-h100",
        "model": str(check.file.with_name("corrupt")),
    }
    status, output = await check.apply(main=corrupt)
    check.expect(status == 1 and "q_proj" in output, "apply exits with the new group's reason")
    check.expect(
        len((await check.groups())["main"]) == len(before["main"]), "the old model has all its groups"
    )


async def unloading(check: ApplyCheck) -> None:
    for action, wanted in (("unload", 503), ("load", 200)):
        status, _ = await check.post(f"/v2/repository/models/other/{action}")
        answered, _ = await check.post("/v1/completions", model="other", prompt="1")
        check.expect(
            (status, answered) == (200, wanted), f"after Triton's {action}, the model gives {wanted}"
        )
    await check.apply(other=None)
    check.expect("other" not in await check.groups(), "a removed model is gone")


STEPS = (in_place, wrong_files, adding, scaling, rolling, failing, unloading)
STEPS_WITHOUT_SPARE = (failing, rolling, adding, unloading)


async def measure(
    check: ApplyCheck, steps: list[Callable[[ApplyCheck], Awaitable[None]]], num_clients: int
) -> None:
    clients = [asyncio.create_task(check.keep_asking("main")) for _ in range(num_clients)]
    await asyncio.sleep(3)
    usual_s = min(check.waits["main"], default=1)
    for step in steps:
        print(step.__name__.replace("_", " "), flush=True)
        check.waits.clear()
        began_at = time.monotonic()
        await step(check)
        if check.broken:
            break
        took_s = time.monotonic() - began_at
        await asyncio.sleep(2)
        slowest = max(check.waits["main"], default=float("inf")) / usual_s
        print(
            f"    took {took_s:.0f} s; its slowest request took {slowest:.1f} times an undisturbed one's time"
        )
    await check.run("status")
    for client in clients:
        client.cancel()
    check.expect(
        not check.failures, f"none of {check.num_answered} requests failed {check.failures[:3] or ''}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-spare", action="store_true")
    parser.add_argument("--placement", default="colocated")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--steps", nargs="+", choices=[each.__name__ for each in STEPS])
    parser.add_argument("--log-dir")
    options = parser.parse_args()
    steps = STEPS_WITHOUT_SPARE if options.no_spare else STEPS
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").mkdir()
        model = write_reciter(Path(folder, "model"))
        corrupt = Path(shutil.copytree(model, Path(folder, "corrupt")))
        weights = corrupt / "model.safetensors"  # spoilt so that only an engine finds out
        weights.write_bytes(weights.read_bytes().replace(b"q_proj", b"x_proj"))
        config = {"model": str(model), "engine": "simulated", "simulated_profile": PROFILE}
        config |= {"placement": options.placement, "max_stage_replicas": 1, "log_dir": options.log_dir}
        reserved = {"cpus_per_rank": os.cpu_count()} if options.no_spare else {}
        config["models"] = [{"served_model_names": "main", **reserved}]
        (file := Path(folder, "fleet.yaml")).write_text(yaml.safe_dump(config))

        def serve(port: int) -> list[str]:
            return [
                *STOPLINE,
                "serve",
                "--config",
                str(file),
                "--port",
                str(port),
                "--grpc-port",
                str(free_port()),
            ]

        async def drive(url: str) -> ApplyCheck:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
                check = ApplyCheck(url, file, config, session)
                chosen = [each for each in steps if not options.steps or each.__name__ in options.steps]
                await measure(check, chosen, options.clients)
                return check

        with running(serve, "main", path="/v1/completions", prompt="1") as server:
            return int(bool(asyncio.run(drive(server.url)).broken))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    sys.exit(main())
