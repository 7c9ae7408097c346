"""Runs the checks in turn, and prints them as a Markdown table."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Awaitable, Callable

import aiohttp

from stopline.app.cli.check import boundaries, features
from stopline.app.cli.check.cancellation import cancellation
from stopline.app.cli.check.client import Client, FailedError, SkippedError, StatusError
from stopline.app.cli.check.mixes import no_max_tokens, random_mixes
from stopline.app.cli.check.sample import PROMPTS, Sample, take_sample
from stopline.app.graph.settings import API_KEY_VARIABLE
from stopline.deployments.engine.simulated.config import FINGERPRINT_SUFFIX
from stopline.deployments.messages.errors import StartupError, one_line

Check = Callable[[Sample], Awaitable[str]]

_TIMEOUT_S = 300  # for one request
_NO_ANSWER = (aiohttp.ClientError, asyncio.TimeoutError)
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError)

_BOUNDARIES: dict[str, Check] = {
    "max_tokens": boundaries.max_tokens,
    "the answer alone": boundaries.answer_alone,
    "echo": boundaries.echo,
    "one BOS": boundaries.one_bos,
    "a prompt too long": boundaries.long_prompt,
    "the model's own end": boundaries.models_own_end,
    "stop strings": boundaries.stop_strings,
    "the first stop wins": boundaries.first_stop_wins,
    "no false stop": boundaries.no_false_stop,
    "stop_regex": boundaries.stop_regex,
    "stop_token_ids": boundaries.stop_token_ids,
}
# An engine may refuse these, by name.
_OPTIONAL: dict[str, Check] = {
    "min_tokens": boundaries.min_tokens,
    "seeds": features.seeds,
    "bad words": features.bad_words,
    "bias and penalty": features.penalties,
    "JSON schema": features.json_schema,
    "regex": features.regex,
    "logprobs": features.logprobs,
    "prompt logprobs": features.prompt_logprobs,
}


def check(url: str, model: str | None, prompt: str | None) -> int:
    """1 if a check fails. Raises `StartupError` if there is no server to check."""
    url = url.strip().rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    return asyncio.run(run_checks(url, model, (prompt,) if prompt else PROMPTS))


async def run_checks(url: str, model: str | None, prompts: tuple[str, ...]) -> int:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
        sample = await _begin(Client(session, url), url, model, prompts)
        print(f"\n| {'Check':<20} | Result | Detail |\n|{'-' * 22}|--------|--------|")
        results = Counter[str]()
        for name, each in CHECKS.items():
            result, detail = await _judge(name, each, sample)
            results[result] += 1
            print(f"| {name:<20} | {result:<6} | {_as_cell(detail)} |", flush=True)
    print(f"\n{results['ok']} passed, {results['FAIL']} failed, {results['skip']} skipped.")
    return 1 if results["FAIL"] else 0


async def _begin(client: Client, url: str, model: str | None, prompts: tuple[str, ...]) -> Sample:
    try:
        cards = {card["id"]: card for card in (await client.call("/v1/models"))["data"]}
        client.model = model or next(iter(cards), "")
        if client.model not in cards:
            raise FailedError(f"it serves {', '.join(cards)}, and not {model}")
        version = "unknown"
        with contextlib.suppress(StatusError, *_WRONG_SHAPE):
            version = (await client.call("/version"))["version"]
        print(f"- Server: version {_as_cell(str(version))}\n- Model: {_as_cell(client.model)}", flush=True)
        sample = await take_sample(client, prompts, cards[client.model].get("max_model_len"))
    except (FailedError, *_NO_ANSWER, *_WRONG_SHAPE) as error:
        hint = f"; set {API_KEY_VARIABLE}" if getattr(error, "status", None) == 401 else ""
        raise StartupError(f"cannot check {url}: {one_line(error)}{hint}") from None
    if str(sample.fingerprint).endswith(FINGERPRINT_SUFFIX):
        print("- Engine: simulated, so these checks test the server and no model")
    print(f"- Greedy: {sample.prompt!r} -> {sample.text!r}")
    return sample


async def _judge(name: str, each: Check, sample: Sample) -> tuple[str, str]:
    try:
        return "ok", await each(sample)
    except SkippedError as error:
        return "skip", str(error)
    except StatusError as error:
        return "skip" if name in _OPTIONAL and error.is_refusal_by_name else "FAIL", str(error)
    except FailedError as error:
        return "FAIL", str(error)
    except _NO_ANSWER as error:
        return "FAIL", f"no answer: {one_line(error)}"
    except _WRONG_SHAPE as error:
        return "FAIL", f"a reply has the wrong shape: {error!r}"


async def _mixed_batch(sample: Sample) -> str:
    """Requests of every kind at once, none of which may disturb another."""
    checks = {"stop strings": boundaries.stop_strings, "max_tokens": boundaries.max_tokens, **_OPTIONAL}
    results = await asyncio.gather(*(_judge(name, each, sample) for name, each in checks.items()))
    for name, (result, detail) in zip(checks, results, strict=True):
        if result == "FAIL":
            raise FailedError(f"{name}: {detail}")
    return f"{sum(result == 'ok' for result, _ in results)} of the checks above, all at once"


_TOGETHER: dict[str, Check] = {
    "mixed batch": _mixed_batch,
    "random mixes": random_mixes,
    "no max_tokens": no_max_tokens,
}
CHECKS = _BOUNDARIES | _OPTIONAL | _TOGETHER | {"cancellation": cancellation}


def _as_cell(text: str) -> str:
    """A server's text must stay in its cell, and must not drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text).replace("|", r"\|")
