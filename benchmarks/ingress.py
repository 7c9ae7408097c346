"""How long the costliest requests within the limits hold the ingress's event loop.

The stages are left out: each request gets an empty answer at once. Times are the process's CPU time, so a
busy machine does not change them. `stall` is the longest that the loop went without a turn.

    python -m benchmarks.ingress
"""

import asyncio
import json
import sys
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import httpx
import numpy as np

from stopline.app.api.http.keys import Keys
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.routes import make_http_app
from stopline.app.graph.settings import Settings
from stopline.deployments.messages import Delta, Finish, ModelInfo, Prompt, Request, ScoredToken, Token

CHAT, COMPLETE, GENERATE = "/v1/chat/completions", "/v1/completions", "/v2/models/ensemble/generate"
VOCAB_SIZE = 2**17
Case = tuple[str, str, Any]


class EmptyService:
    settings = Settings.parse({"model": "empty"})
    model = ModelInfo(identity="", max_seq_len=2**17, vocab_size=VOCAB_SIZE, eos_token_ids=())
    is_full = False

    async def generate(self, request: Request, delivered: Delta | None = None) -> AsyncGenerator[Delta, None]:
        token = Token(1, b"a")
        for index in range(len(request.prompts) * request.n):
            count = request.sampling.prompt_logprobs
            scores = None if count is None else [ScoredToken(token, -1.0, [(token, -1.0)] * count)] * 8192
            finish = Finish(reason="stop", prompt_tokens=1, completion_tokens=1)
            yield Delta(index, prompt_logprobs=scores, finish=finish)

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        return [Token(1, b"a")] * min(len(getattr(prompt, "text", "")), 2**18)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        return ""


def tensors(**arrays: np.ndarray) -> tuple[bytes, bytes]:
    described = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": {"f": "FP32", "i": "INT32"}[array.dtype.kind],
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    return json.dumps({"inputs": described}).encode(), b"".join(array.tobytes() for array in arrays.values())


def cases() -> Iterator[Case]:
    said = [{"role": "user", "content": "a"}]
    junk = {f"{'stop_regex_tokens_include_'[i % 7 :]}{i}".ljust(60, "t"): 1 for i in range(250)}
    near = {f"qq{'max_completion_tokens'[::-1]}{i}": 1 for i in range(250)}
    rows = {"text_input": ["a"] * 256, "temperature": [row / 256 for row in range(256)]}
    tool = {"type": "function", "name": "f", "parameters": {"type": "object"}}
    yield "an ordinary chat", CHAT, {"messages": said}
    yield "250 junk names", CHAT, {"messages": said, **near}
    yield "250 junk names, Triton", GENERATE, {"text_input": "a", **near}
    yield "junk names at each level", "/v1/responses", {"input": "a", "text": near, "reasoning": near, **junk}
    yield "256 rows, a shared bias", GENERATE, rows | {"embedding_bias": [1] * 14000}
    yield "256 rows, shared words", GENERATE, rows | {"stop_words": [str(i) for i in range(1000)]}
    ids, biases = np.ones((256, 1), np.int32), np.random.default_rng(0).random((256, 16000), np.float32)
    yield (
        "256 rows, a bias each",
        "/v2/models/tensorrt_llm/infer",
        tensors(input_ids=ids, embedding_bias=biases),
    )
    yield (
        "4M ids in a tensor",
        "/v2/models/tensorrt_llm/infer",
        tensors(input_ids=np.ones((256, 16000), np.int32)),
    )
    yield (
        "biases from words",
        "/v2/models/preprocessing/generate",
        {
            "QUERY": ["a"] * 32,
            "EMBEDDING_BIAS_WORDS": ["a"],
            "EMBEDDING_BIAS_WEIGHTS": [1],
        },
    )
    yield "5M ids", COMPLETE, {"prompt": [1] * 5_000_000}
    yield "5M ids in 256 prompts", COMPLETE, {"prompt": [[1] * 20_000] * 256}
    yield "5M nulls in a list of words", COMPLETE, {"prompt": "a", "stop": [None] * 3_000_000}
    yield (
        "a bias for every token",
        COMPLETE,
        {"prompt": "a", "logit_bias": dict.fromkeys(range(VOCAB_SIZE), 1)},
    )
    yield "50,000 messages", CHAT, {"messages": said * 49_000}
    yield "900 empty calls", CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}] * 10_000}]}
    yield "30,000 tools, echoed", "/v1/responses", {"input": "a", "stream": True, "tools": [tool] * 27_000}
    yield "a 15 MB text", "/v1/messages", {"messages": [{"role": "user", "content": "é\\" * 1_800_000}]}
    yield "262,144 tokens spelled", "/tokenize", {"prompt": "a" * 2**18, "return_token_strs": True}
    yield "a scored prompt", COMPLETE, {"prompt": "a", "prompt_logprobs": 20}
    yield "a scored prompt, streamed", COMPLETE, {"prompt": "a", "echo": True, "logprobs": 20, "stream": True}


async def measure(client: httpx.AsyncClient, path: str, body: Any) -> tuple[int, int, float, float]:
    """The body's size, the status, the CPU seconds in all, and the most of them between two turns."""
    head, binary = (
        body if isinstance(body, tuple) else (json.dumps(body, separators=(",", ":")).encode(), b"")
    )
    headers = {"Inference-Header-Content-Length": str(len(head))} if binary else {}
    call = asyncio.create_task(client.post(path, content=head + binary, headers=headers))
    began = last = time.process_time()
    stall_s = 0.0
    while not call.done():
        await asyncio.sleep(0.001)
        now = time.process_time()
        stall_s, last = max(stall_s, now - last), now
    return len(head + binary), call.result().status_code, last - began, stall_s


async def main(only: list[str]) -> None:
    app = make_http_app(ModelRegistry.of(EmptyService()), Keys())  # type: ignore[arg-type]
    print("| Request | KiB | Status | CPU, ms | Stall, ms |\n|---|---|---|---|---|")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://ingress") as client:
        await client.post(CHAT, json={})
        for name, path, body in cases():
            if not only or any(word in name for word in only):
                size, status, cpu_s, stall_s = await measure(client, path, body)
                print(f"| {name} | {size >> 10} | {status} | {1e3 * cpu_s:.0f} | {1e3 * stall_s:.0f} |")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
