"""Sampling, constraints and scores. Each check returns a few words on what it saw, or raises."""

import asyncio
import json
import re

from stopline.app.cli.check.client import FailedError, expect
from stopline.app.cli.check.sample import TOLERANCE, Sample

_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}


async def seeds(sample: Sample) -> str:
    bodies = [sample.body(temperature=2, max_tokens=16, seed=seed) for seed in range(4)]
    alone = [(await sample.client.ask(body)).text for body in bodies]
    together = [each.text for each in await asyncio.gather(*map(sample.client.ask, bodies))]
    if len(set(alone)) == 1:
        raise FailedError(f"four seeds at temperature 2 all gave {alone[0]!r}")
    changed = [pair for pair in zip(alone, together, strict=True) if pair[0] != pair[1]]
    if len(changed) > 1:  # rounding differs between batches, and now and then flips a draw
        raise FailedError(f"{len(changed)} of 4 seeds gave another answer in a batch, such as {changed[0]}")
    return f"{4 - len(changed)} of 4 the same alone and in a batch"


async def bad_words(sample: Sample) -> str:
    boundary = sample.boundary()
    words = [sample.text[boundary - 2 : boundary + 2], sample.text[boundary : boundary + 2]]
    for word in words:
        text = (await sample.client.ask(sample.body(bad_words=[word]))).text
        if word in text:
            raise FailedError(f"the answer has the bad word {word!r}: {text!r}")
        before = max((each for each in sample.texts if word not in each), key=len)
        expect(text[: len(before)], before, f"the answer before the bad word {word!r}")
    return f"across and inside tokens: {words}"


async def penalties(sample: Sample) -> str:
    fields = {"logit_bias": {str(sample.token_ids[0]): 100}, "max_tokens": 3}
    expect(
        (await sample.client.ask(sample.body(**fields))).token_ids, sample.token_ids[:1] * 3, f"with {fields}"
    )
    once = await sample.client.tokenize(sample.prompt)
    prompt_ids = once + sample.token_ids[:1] + once[-3:]
    bodies = [sample.body(prompt=prompt_ids, max_tokens=1, repetition_penalty=each) for each in (1, 50)]
    plain, penalized = [(await sample.client.ask(body)).token_ids for body in bodies]
    if plain[0] not in prompt_ids:
        return "logit_bias holds; the model repeats nothing to penalize"
    if penalized == plain:
        raise FailedError(f"with a repetition_penalty of 50 the prompt's token {plain[0]} still comes first")
    return "both change the answer"


async def json_schema(sample: Sample) -> str:
    shape = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": _SCHEMA}}
    answer = await sample.client.ask(sample.body(response_format=shape, ignore_eos=False, max_tokens=256))
    try:
        value = json.loads(answer.text)
    except ValueError:
        value = None
    if value not in [
        {"colour": colour, "ripe": ripe} for colour in ("red", "green") for ripe in (False, True)
    ]:
        raise FailedError(f"the answer does not fit the schema: {answer.text!r}")
    expect(answer.finish_reason, "stop", "finish_reason after a schema")
    return json.dumps(value)


async def regex(sample: Sample) -> str:
    pattern = r"[0-9]{3}-[a-f]{2}"
    fields = {
        "structured_outputs": {"regex": pattern},
        "temperature": 1,
        "ignore_eos": False,
        "max_tokens": 16,
    }
    if not re.fullmatch(pattern, text := (await sample.client.ask(sample.body(**fields))).text):
        raise FailedError(f"the answer does not fit {pattern}: {text!r}")
    return text


async def _score(sample: Sample) -> list[float]:
    answer = await sample.client.ask(sample.body(logprobs=2))
    expect(answer, sample.whole(), "with logprobs")
    scores = answer.reply["choices"][0]["logprobs"]
    expect(len(scores["token_logprobs"]), len(sample.token_ids), "the number of logprobs")
    for value, top in zip(scores["token_logprobs"], scores["top_logprobs"], strict=True):
        if value > 0 or abs(value - max(top.values())) > 1e-3:
            raise FailedError(f"a greedy token has the logprob {value} beside the alternatives {top}")
    return list(scores["token_logprobs"])


async def logprobs(sample: Sample) -> str:
    return f"{len(await _score(sample))} greedy tokens, each the likeliest"


async def prompt_logprobs(sample: Sample) -> str:
    token_ids = await sample.client.tokenize(sample.prompt) + sample.token_ids
    answer = await sample.client.ask(sample.body(prompt=token_ids, echo=True, logprobs=0, max_tokens=0))
    scores = answer.reply["choices"][0]["logprobs"]["token_logprobs"]
    expect(len(scores), len(token_ids), "the number of a prompt's logprobs")
    drawn = await _score(sample)
    gap = max(abs(a - b) for a, b in zip(scores[-len(drawn) :], drawn, strict=True))
    if gap > TOLERANCE:
        raise FailedError(
            f"the answer's tokens score {scores[-len(drawn) :]} in a prompt, but {drawn} as made"
        )
    return f"within {gap:.3f} of the same tokens as made"
