import asyncio
import fcntl
from pathlib import Path

import pytest

from stopline.app.batch import runner
from stopline.app.cli.batch import command
from stopline.app.cli.main import main
from stopline.app.graph.settings import API_KEY_VARIABLE
from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.deployments.messages.errors import ServingError
from tests.support.api import END, ScriptedService, said, serving
from tests.support.batches import line, numbered, parse
from tests.support.local import RecordingMeter, scripted_pipeline

IN, OUT, ERRORS = Path("in.jsonl"), Path("out.jsonl"), Path("out.errors.jsonl")


@pytest.fixture(autouse=True)
def in_a_thread(monkeypatch, tmp_path):
    """The server has this one, and only the main thread may set signals' handlers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "owned_resources", command.ExitStack)
    monkeypatch.setattr(runner, "_PAUSE_S", 0.01)


async def run(api, *flags):
    return await asyncio.to_thread(main, ["batch", str(IN), str(OUT), "--url", f"{api.url}/v1", *flags])


def ids(path):
    return sorted(each["custom_id"] for each in parse(path.read_bytes()))


async def test_a_second_run_does_only_what_a_kill_or_a_fault_left(scripted, capsys):
    IN.write_bytes(numbered(4) + line("chat", "/v1/chat/completions", messages=7))
    assert await run(scripted) == command.SOME_FAILED
    assert (ids(OUT), parse(ERRORS.read_bytes())[0]["error"]["line"]) == (list("0123"), 5)
    assert "4 of 5 lines are answered in out.jsonl; 1 failed: see out.errors.jsonl" in capsys.readouterr().err
    OUT.write_bytes(OUT.read_bytes()[:-30])
    IN.write_bytes(b"\r\n" + line("chat", "/v1/chat/completions", messages=said("Hi")) + numbered(4))
    scripted.service.requests.clear()
    assert await run(scripted) == 0
    assert (ids(OUT), ERRORS.exists()) == ([*"0123", "chat"], False)
    assert [request.is_flex for request in scripted.service.requests] == [True, True]
    assert await asyncio.to_thread(main, ["batch", str(IN), str(OUT)]) == 0  # which needs no server now


@pytest.mark.parametrize(
    ("spoil", "flags", "words"),
    [
        (lambda: IN.write_bytes(line("0", prompt="Other")), [], "line 1 has changed"),
        (lambda: OUT.write_text("My notes"), [], "no result of ours"),
        (lambda: ERRORS.write_text("My notes"), [], "set --errors"),
        (lambda: IN.write_text("{}", "utf-16"), [], "in.jsonl is in UTF-16"),
        (IN.unlink, [], "in.jsonl: No such file"),
        (dict, ["--errors", "./in.jsonl"], "three different files"),
        (dict, ["--errors", "."], "not a regular file"),
        (dict, ["--max-batch-size", "2"], "--max-batch-size is for a server of its own"),
    ],
)
async def test_what_would_lose_or_mix_up_results_is_refused(scripted, capsys, spoil, flags, words):
    IN.write_bytes(numbered(1))
    await run(scripted)
    spoil()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert await run(scripted, *flags) == 1
    assert words in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


async def test_two_runs_do_not_share_a_file(scripted, capsys):
    IN.write_bytes(numbered(1))
    with OUT.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert await run(scripted) == 1
    assert "another `stopline batch`" in capsys.readouterr().err


async def test_it_keeps_to_a_keys_limit_and_waits_out_a_failure(monkeypatch, capsys):
    class Faltering(ScriptedService):
        most_open = 0

        async def generate(self, request):
            self.requests.append(request)
            if len(self.requests) == 5:
                raise ServingError("unavailable", "the engine died")
            self.num_open += 1
            self.most_open = max(self.most_open, self.num_open)
            await asyncio.sleep(0.02)
            self.num_open -= 1
            yield END

    IN.write_bytes(numbered(30))
    Path("keys").write_text("ann: {key: sk-ann-1, max_concurrent_requests: 3}")
    service = Faltering(api_keys_file="keys")
    async with serving(
        scripted_pipeline(service, Ledger(service.settings, RecordingMeter())), None, "keys"
    ) as api:
        assert await run(api) == 1 and API_KEY_VARIABLE in capsys.readouterr().err
        monkeypatch.setenv(API_KEY_VARIABLE, "sk-ann-1")
        assert await run(api) == 0
    assert (len(set(ids(OUT))), len(service.requests), service.most_open) == (30, 31, 3)
