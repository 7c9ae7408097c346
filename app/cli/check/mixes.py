"""Random mixes of every kind of request, each held to the answer that it gave alone.

Rounding differs between batches. So tokens are compared only as far as the model is sure of them, and
scores only on average: a fault that reads another request's logits is far beyond both.
"""

import asyncio
import random
import secrets
from dataclasses import dataclass

from stopline.app.cli.check.client import COMPLETIONS, Answer, Body, FailedError, StatusError
from stopline.app.cli.check.sample import TOLERANCE, Sample, count_sure_tokens

_NUM_MIXES, _MIX_SIZE = 6, 12
_LONG_PROMPT = 256  # tokens
_SPREAD_S = 0.05  # over which a mix is sent, so that prompts also meet answers under way
_NUM_STREAMS, _STREAM_TOKENS = 16, 128


@dataclass(frozen=True, eq=False)
class _Kind:
    name: str
    body: Body
    num_sure: int | None  # of its tokens; None if all are
    is_plain: bool  # it edits no logits. An engine may score prompts differently beside one that does.


async def random_mixes(sample: Sample) -> str:
    alone = {}
    for kind in await _list_kinds(sample):
        try:
            alone[kind] = await _ask(sample, kind)
        except StatusError as error:
            if not error.is_refusal_by_name:
                raise
    rng = random.Random(0)
    for number in range(_NUM_MIXES):
        pool = [kind for kind in alone if kind.is_plain or number % 2]
        mix = (pool + rng.choices(pool, k=_MIX_SIZE))[: max(_MIX_SIZE, len(pool))]
        asked = (_ask(sample, kind, rng.uniform(0, _SPREAD_S)) for kind in mix)
        for kind, answer in zip(mix, await asyncio.gather(*asked, return_exceptions=True), strict=True):
            if isinstance(answer, BaseException):
                raise answer
            _compare(kind, alone[kind], answer)
    return f"{_NUM_MIXES} mixes of {len(alone)} kinds of request, each as it is alone"


async def no_max_tokens(sample: Sample) -> str:
    """An engine that reserves the whole context for each such request runs only a few."""
    if (endless := await _count_together(sample, None)) < _NUM_STREAMS:
        bounded = await _count_together(sample, min(_STREAM_TOKENS, (sample.max_model_len or 2**20) // 2))
        if 2 * (endless + 1) <= bounded:  # a small batch holds back both kinds
            raise FailedError(f"{endless} streams ran together without max_tokens, but {bounded} with it")
    return f"{endless} of {_NUM_STREAMS} streams ran together"


async def _count_together(sample: Sample, max_tokens: int | None) -> int:
    """The streams that have begun by the time that one has come far, or ended."""
    begun: set[int] = set()

    async def follow(number: int) -> None:
        body, answer = sample.body(max_tokens=max_tokens, stream=True), Answer()
        async with await sample.client.open(COMPLETIONS, body) as response:
            async for line in response.content:
                answer.add_line(line)
                if answer.token_ids:
                    begun.add(number)
                if len(begun) == _NUM_STREAMS or len(answer.token_ids) >= _STREAM_TOKENS:
                    return

    tasks = [asyncio.create_task(follow(number)) for number in range(_NUM_STREAMS)]
    try:
        await next(asyncio.as_completed(tasks))
        return len(begun)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _list_kinds(sample: Sample) -> list[_Kind]:
    client, first = sample.client, sample.token_ids[0]
    prompt_ids = await client.tokenize(sample.prompt)
    length = min(_LONG_PROMPT, (sample.max_model_len or _LONG_PROMPT) // 2)
    long = prompt_ids + (sample.token_ids * length)[:length] + prompt_ids[-3:]
    num_sure = await count_sure_tokens(client, sample.prompt)
    literal = {"structured_outputs": {"regex": "123-abc"}, "ignore_eos": False, "max_tokens": 16}
    plain: dict[str, tuple[Body, int | None]] = {
        "a greedy answer": ({}, num_sure),
        "a sampled answer": ({"temperature": 1, "top_p": 0.01}, num_sure),  # which leaves one token
        "no max_tokens": ({"max_tokens": None, "stop_token_ids": [first]}, None),
        "a long prompt": ({"prompt": long}, await count_sure_tokens(client, long) or 0),
        "logprobs": ({"logprobs": 2}, num_sure),
        "a scored prompt": ({"prompt": long, "echo": True, "logprobs": 0, "max_tokens": 0}, None),
    }
    if num_sure == 0:  # a flipped first token would leave it without an end
        del plain["no max_tokens"]
    edited: dict[str, tuple[Body, int | None]] = {
        "a seed": ({"temperature": 1, "top_p": 0.01, "seed": 1}, num_sure),
        "logit_bias": ({"logit_bias": {str(first): 100}}, None),
        "allowed_token_ids": ({"allowed_token_ids": [first]}, None),
        "a penalty": ({"presence_penalty": 0.01}, num_sure),
        "bad_words": ({"bad_words": ["\N{SNOWMAN}"]}, num_sure),
        "a regex": (literal, None),
    }
    return [
        _Kind(name, sample.body(**fields), count, name in plain)
        for name, (fields, count) in (plain | edited).items()
    ]


async def _ask(sample: Sample, kind: _Kind, delay_s: float = 0) -> Answer:
    await asyncio.sleep(delay_s)
    return await sample.client.ask(kind.body | {"cache_salt": secrets.token_hex(8)})  # so that it prefills


def _compare(kind: _Kind, alone: Answer, answer: Answer) -> None:
    before, now = (_outline(each, kind.num_sure) for each in (alone, answer))
    if now != before:
        raise FailedError(f"{kind.name} gave {before!r} alone, but {now!r} beside other requests")
    old, new = (_read_scores(each)[: kind.num_sure] for each in (alone, answer))
    gaps = [abs(a - b) for a, b in zip(old, new, strict=True)]
    if sum(gaps) > TOLERANCE * len(gaps):
        mean = sum(gaps) / len(gaps)
        raise FailedError(f"{kind.name}: logprobs moved by {mean:.2f} on average beside other requests")


def _outline(answer: Answer, num_sure: int | None) -> object:
    """By text where all is sure, since a grammar's text can be spelt in several ways."""
    return answer.text if num_sure is None else answer.token_ids[:num_sure]


def _read_scores(answer: Answer) -> list[float]:
    scores = (answer.reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or []
    return [each for each in scores if each is not None]
