"""The baseline graph: the same four stages, with tokens passed along streaming handles."""

import asyncio
import json
from collections.abc import AsyncIterator

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import StreamingResponse
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from benchmarks.free_engine import STEP_S, TOKEN_ID

# Beyond this, and reserving no CPUs, everything is on Serve's defaults.
stage = serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})


@stage
class Preprocessor:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    async def __call__(self, prompt: str) -> list[int]:
        return self._tokenizer.encode(prompt).ids


@stage
class Engine:
    async def __call__(self, prompt_ids: list[int], max_tokens: int) -> AsyncIterator[int]:
        yield TOKEN_ID
        for _ in range(max_tokens - 1):
            await asyncio.sleep(STEP_S)
            yield TOKEN_ID


@stage
class Postprocessor:
    def __init__(self, tokenizer: Tokenizer, engine: DeploymentHandle) -> None:
        self._tokenizer = tokenizer
        self._engine = engine.options(stream=True)

    async def __call__(self, prompt_ids: list[int], max_tokens: int, stop: str) -> AsyncIterator[str]:
        decoder, tail = DecodeStream(), ""
        async for token_id in self._engine.remote(prompt_ids, max_tokens):
            text = decoder.step(self._tokenizer, token_id) or ""
            if stop in (tail := tail[-len(stop) :] + text):
                return
            yield text


@stage
class Ingress:
    def __init__(self, preprocessor: DeploymentHandle, postprocessor: DeploymentHandle) -> None:
        self._preprocessor = preprocessor
        self._postprocessor = postprocessor.options(stream=True)

    async def __call__(self, request: Request) -> StreamingResponse:
        body = await request.json()
        prompt_ids = await self._preprocessor.remote(body["prompt"])
        texts = self._postprocessor.remote(prompt_ids, body["max_tokens"], body["stop"])
        events = (f"data: {json.dumps({'choices': [{'text': text}]})}\n\n" async for text in texts)
        return StreamingResponse(events, media_type="text/event-stream")


def build(tokenizer: Tokenizer) -> serve.Application:
    return Ingress.bind(Preprocessor.bind(tokenizer), Postprocessor.bind(tokenizer, Engine.bind()))
