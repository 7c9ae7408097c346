"""The model's own greedy answer to one prompt, from which the checks work out what to expect."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Any

from stopline.app.cli.check.client import Answer, Body, Client, FailedError, SkippedError, StatusError, expect

# Models are sure of how these go on.
PROMPTS = (
    "January, February, March,",
    "Monday, Tuesday, Wednesday,",
    "one, two, three, four, five,",
    "Alpha, Beta, Gamma, Delta,",
)
_MAX_TOKENS, _MIN_TOKENS = 12, 6
# In half precision a logprob moves this much with the batch and the cache, so a closer race may flip.
TOLERANCE = 0.4


@dataclass(frozen=True)
class Sample:
    client: Client
    prompt: str
    max_model_len: int | None
    token_ids: list[int]
    texts: list[str]  # of the first 0, 1, 2, ... tokens
    fingerprint: str | None

    @property
    def text(self) -> str:
        return self.texts[-1]

    def body(self, **fields: Any) -> Body:
        return _greedy(self.prompt, len(self.texts) - 1) | fields

    def whole(self) -> Answer:
        return Answer(self.text, "length", None, len(self.texts) - 1)

    def ending_at(self, end: int, keep: int, reason: str | int) -> Answer:
        """The answer whose stop is complete at the character `end`, with `keep` characters left."""
        num_tokens = next(count for count, text in enumerate(self.texts) if len(text) >= end)
        return Answer(self.text[:keep], "stop", reason, num_tokens)

    def boundary(self) -> int:
        """A place in the text between two tokens, with two characters on each side."""
        places = [len(text) for text in self.texts[2:] if 2 <= len(text) <= len(self.text) - 2]
        if not places:
            raise SkippedError("the model's answer has too little text: choose another with --prompt")
        return places[0]

    async def expect(self, expected: Answer, **fields: Any) -> None:
        """Both whole and streamed."""
        body = self.body(**fields)
        whole, streamed = await asyncio.gather(self.client.ask(body), self.client.stream(body))
        expect(whole, expected, f"with {fields}")
        expect(streamed, expected, f"streamed with {fields}")


def _greedy(prompt: str | list[int], max_tokens: int) -> Body:
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": max_tokens, **fields}


async def take_sample(client: Client, prompts: tuple[str, ...], max_model_len: int | None) -> Sample:
    """Takes the prompt whose answer is safe from close races for longest."""
    counts = {prompt: await count_sure_tokens(client, prompt) or 0 for prompt in prompts}
    prompt = max(counts, key=counts.__getitem__)
    num_tokens = max(counts[prompt], _MIN_TOKENS)
    answers = [await client.ask(_greedy(prompt, count)) for count in range(1, num_tokens + 1)]
    if not answers[-1].token_ids:
        raise FailedError("the answer has no token_ids, although return_token_ids was sent")
    texts, fingerprint = ["", *(each.text for each in answers)], answers[-1].reply.get("system_fingerprint")
    return Sample(client, prompt, max_model_len, answers[-1].token_ids, texts, fingerprint)


async def count_sure_tokens(client: Client, prompt: str | list[int]) -> int | None:
    """Of the greedy answer, before its first close race. None if the server gives no logprobs."""
    try:
        answer = await client.ask(_greedy(prompt, _MAX_TOKENS) | {"logprobs": 2})
    except StatusError:  # the check of logprobs will say so
        return None
    tops = (answer.reply["choices"][0].get("logprobs") or {}).get("top_logprobs") or []
    leads = (max(top.values()) - min(top.values()) for top in tops)
    return len(list(itertools.takewhile(lambda lead: lead > TOLERANCE, leads)))
