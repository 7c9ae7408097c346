"""Random mixes of every kind of request, each held to the answer that it gave alone.

Rounding differs between batches. So tokens are compared only as far as the model is sure of them, and
scores only on average: a fault that reads another request's logits is far beyond both.
"""

import asyncio
import random
import secrets
from dataclasses import dataclass

from stopline.app.cli.check.client import Answer, Body, FailedError, StatusError
from stopline.app.cli.check.sample import TOLERANCE, Sample, count_sure_tokens

_NUM_MIXES, _MIX_SIZE = 6, 12
_LONG_PROMPT = 256  # tokens
_SPREAD_S = 0.05  # over which a mix is sent, so that prompts also meet answers under way


@dataclass
class _Kind:
    name: str
    body: Body
    num_sure: int | None  # of its tokens; None if all are
    is_plain: bool  # it edits no logits. An engine may score prompts differently beside one that does.
    alone: Answer | None = None


async def random_mixes(sample: Sample) -> str:
    kinds = [kind for kind in await _list_kinds(sample) if await _run_alone(sample, kind)]
    rng = random.Random(0)
    for number in range(_NUM_MIXES):
        pool = [kind for kind in kinds if kind.is_plain or number % 2]
        mix = (pool + rng.choices(pool, k=_MIX_SIZE))[: max(_MIX_SIZE, len(pool))]
        asked = (_ask(sample, kind, rng.uniform(0, _SPREAD_S)) for kind in mix)
        for kind, answer in zip(mix, await asyncio.gather(*asked, return_exceptions=True), strict=True):
            if isinstance(answer, BaseException):
                raise answer
            _compare(kind, answer)
    return f"{_NUM_MIXES} mixes of {len(kinds)} kinds of request, each as it is alone"


async def _list_kinds(sample: Sample) -> list[_Kind]:
    client, first = sample.client, sample.token_ids[0]
    prompt_ids = (await client.call("/tokenize", {"prompt": sample.prompt}))["tokens"]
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


async def _run_alone(sample: Sample, kind: _Kind) -> bool:
    try:
        kind.alone = await _ask(sample, kind)
    except StatusError as error:
        if not error.is_refusal_by_name:
            raise
    return kind.alone is not None


async def _ask(sample: Sample, kind: _Kind, delay_s: float = 0) -> Answer:
    await asyncio.sleep(delay_s)
    return await sample.client.ask(kind.body | {"cache_salt": secrets.token_hex(8)})  # so that it prefills


def _compare(kind: _Kind, answer: Answer) -> None:
    assert kind.alone is not None
    before, now = (_outline(each, kind.num_sure) for each in (kind.alone, answer))
    if now != before:
        raise FailedError(f"{kind.name} gave {before!r} alone, but {now!r} beside other requests")
    old, new = (_read_scores(each)[: kind.num_sure] for each in (kind.alone, answer))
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
