"""`stopline check` on the real pipeline, and on the same with one promise broken at a time."""

import asyncio
import contextlib
import dataclasses
import re

import pytest
from msgspec.structs import replace
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from stopline.app.api.generation import translation
from stopline.app.cli.check import cancellation, mixes, run
from stopline.app.cli.main import main
from stopline.deployments.messages import Stops
from stopline.deployments.messages.errors import RequestError
from tests.support.api import serving
from tests.support.cluster import free_port
from tests.support.local import local_service

ROW = re.compile(r"^\| (.+?) +\| (ok|FAIL|skip) +\| (.*) \|$", re.MULTILINE)


@pytest.fixture(scope="module")
async def server(reciter):
    async def metrics(_):
        finishes = [key for key in service.meter.values if isinstance(key, tuple) and "cancelled" in key]
        cancelled = sum(len(service.meter.values[key]) for key in finishes)
        return PlainTextResponse(
            f"stopline_running_sequences {service.group.stats.running}\n"
            f'stopline_finishes_total{{reason="cancelled"}} {cancelled}\n'
        )

    with local_service(reciter, served_model_names="reciter") as service:
        async with serving(service, extra_routes=[Route("/metrics", metrics)]) as api:
            yield api


@pytest.fixture(scope="module")
def samples():
    return []


@pytest.fixture
def check(server, capsys, monkeypatch, samples):
    """`await check(*names)` runs those checks, or all, and gives the exit status and the table's rows."""

    take_sample = run.take_sample

    async def take_once(client, *rest):
        if not samples:
            samples.append(await take_sample(client, *rest))
        return dataclasses.replace(samples[0], client=client)

    async def check(*names):
        monkeypatch.setattr(run, "take_sample", take_once)
        if names:
            monkeypatch.setattr(run, "CHECKS", {name: run.CHECKS[name] for name in names})
        status = await asyncio.to_thread(main, ["check", f" 127.0.0.1:{server.port}/v1/ ", "--prompt", "1"])
        return status, {name: tuple(rest) for name, *rest in ROW.findall(capsys.readouterr().out)}

    return check


@pytest.fixture
def tamper(server, monkeypatch):
    """`tamper(change)` has the server answer `change(request)` in place of each request."""
    generate = server.service.generate
    return lambda change: monkeypatch.setattr(server.service, "generate", lambda each: generate(change(each)))


def sampling(**fields):
    return lambda request: replace(request, sampling=replace(request.sampling, **fields))


def stops(change):
    return lambda request: replace(request, stops=replace(request.stops, **change(request.stops)))


FAULTS = {
    "stop strings": stops(lambda _: {"include_match": True}),
    "the first stop wins": stops(lambda asked: {"strings": asked.strings[:1]}),
    "no false stop": stops(lambda asked: {"strings": tuple(each[:-1] for each in asked.strings)}),
    "stop_regex": lambda request: replace(request, stops=Stops(ignore_eos=True)),
    "stop_token_ids": stops(lambda _: {"token_ids": ()}),
    "max_tokens": lambda request: replace(request, max_tokens=request.max_tokens + request.stream),
    "echo": lambda request: replace(request, echo=False),
    "a prompt too long": lambda request: replace(request, truncate_prompt_tokens=-1),
    "min_tokens": sampling(min_tokens=0),
    "seeds": sampling(seed=1),
    "bad words": sampling(bad_words=()),
    "bias and penalty": sampling(repetition_penalty=1),
    "JSON schema": lambda request: replace(request, output_format=None),
    "regex": lambda request: replace(request, output_format=None),
    "logprobs": sampling(logprobs=None),
}


async def test_a_sound_server_passes_every_check(check):
    status, rows = await check()
    assert {name: row for name, row in rows.items() if row[0] != "ok"} == {}
    assert (status, list(rows)) == (0, list(run.CHECKS))


@pytest.mark.parametrize("name", FAULTS)
async def test_a_broken_rule_fails_its_check(check, tamper, monkeypatch, name):
    monkeypatch.setattr(translation, "check_early", lambda *_: None)  # it comes before the tampering
    tamper(FAULTS[name])
    status, rows = await check(name, "one BOS")
    assert (status, rows[name][0], rows["one BOS"][0]) == (1, "FAIL", "ok")


async def test_a_fault_that_shows_only_beside_other_requests_fails_the_mixed_batch(check, tamper, server):
    forget = sampling(bad_words=())
    tamper(lambda request: forget(request) if server.service.group.stats.running else request)
    status, rows = await check("bad words", "mixed batch")
    assert (status, rows["bad words"][0], rows["mixed batch"][0]) == (1, "ok", "FAIL")


@pytest.mark.parametrize(
    ("shift", "moves_tokens", "result"), [(0.3, 0, "ok"), (5, 0, "FAIL"), (0, 1, "FAIL")]
)
async def test_random_mixes_tell_a_neighbours_logits_from_rounding(
    check, server, monkeypatch, shift, moves_tokens, result
):
    group = server.service.group
    on_step = group._on_step

    def disturb(step):
        for output in step.outputs if len(server.service.replica._calls) > 1 else ():
            if scores := output.admission and output.admission.prompt_logprobs:
                scores[:] = [replace(each, value=each.value - shift) for each in scores]
            if not output.finished:
                output.token_ids = [each + moves_tokens for each in output.token_ids]
        on_step(step)

    monkeypatch.setattr(mixes, "_NUM_MIXES", 1)
    monkeypatch.setattr(group, "_on_step", disturb)
    assert (await check("random mixes"))[1]["random mixes"][0] == result


@pytest.mark.parametrize(
    ("is_held_back", "result"), [(lambda limit: limit is None, "FAIL"), (lambda _: True, "ok")]
)
async def test_requests_without_max_tokens_must_run_together_as_others_do(
    check, server, monkeypatch, is_held_back, result
):
    generate, places = server.service.generate, asyncio.Semaphore(2)

    async def few_at_a_time(request):
        async with (
            places if is_held_back(request.max_tokens) else contextlib.nullcontext(),
            contextlib.aclosing(generate(request)) as deltas,
        ):
            async for delta in deltas:
                yield delta

    monkeypatch.setattr(mixes, "_STREAM_TOKENS", 48)
    monkeypatch.setattr(server.service, "generate", few_at_a_time)
    assert (await check("no max_tokens"))[1]["no max_tokens"][0] == result


async def test_an_engine_that_ignores_aborts_fails(check, server, monkeypatch):
    group, ignored = server.service.group, []
    with monkeypatch.context() as patch:
        patch.setattr(cancellation, "_WAIT_S", 0.3)
        patch.setattr(group, "abort", ignored.extend)
        status, rows = await check("cancellation")
    group.abort(ignored)
    assert (status, rows["cancellation"][0]) == (1, "FAIL")


@pytest.mark.parametrize(("reason", "result"), [("is not available here", "skip"), ("is odd", "FAIL")])
async def test_only_a_refusal_by_name_is_skipped_and_its_text_stays_in_the_cell(
    check, tamper, reason, result
):
    def refuse(request):
        if request.sampling.bad_words:
            raise RequestError(f"bad_words {reason}: a|b\n\x1b[2J", "bad_words")
        return request

    tamper(refuse)
    status, rows = await check("bad words")
    assert (status, rows["bad words"][0]) == (int(result == "FAIL"), result)
    assert r"a\|b" in rows["bad words"][1]
    assert rows["bad words"][1].isprintable()


async def test_what_keeps_it_from_starting_is_one_line(server, capsys, monkeypatch):
    async def complaint(*arguments):
        assert await asyncio.to_thread(main, ["check", *arguments]) == 1
        [line] = capsys.readouterr().err.splitlines()
        return line

    assert "cannot check http://127.0.0.1" in await complaint(f"127.0.0.1:{free_port()}")
    assert "and not other" in await complaint(server.url, "--model", "other")
    async with serving(server.service, api_key="secret") as locked:
        assert "set STOPLINE_API_KEY" in await complaint(locked.url)
        monkeypatch.setenv("STOPLINE_API_KEY", "secret")
        assert "it serves reciter" in await complaint(locked.url, "--model", "other")
