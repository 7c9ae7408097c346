"""Texts a second from 16 HTTP clients, beside sentence-transformers given the same texts in one call."""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import aiohttp

from benchmarks import servers
from benchmarks.load import ratios, spread

NUM_CLIENTS = 16
_WORDS = "the river bank raised its rates after a long dry summer while farmers waited for rain".split()  # noqa: SIM905
_QUERY = "why did the bank raise its rates"

# Words in a text, at least and at most; texts in a request; texts in all.
WORKLOADS = {
    "sentences, 32 a request": (8, 40, 32, 512),
    "sentences, 1 a request": (8, 40, 1, 256),
    "passages, 8 a request": (60, 200, 8, 128),
    "passages, 1 a request": (60, 200, 1, 96),
}


async def send_all(url: str, bodies: list[dict[str, Any]]) -> None:
    pending = iter(bodies)

    async def client() -> None:
        for body in pending:
            async with session.post(url, json=body, raise_for_status=True) as response:
                await response.json()

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client() for _ in range(NUM_CLIENTS)))


def make_body(texts: list[str], reranks: bool) -> dict[str, Any]:
    """OpenAI's client asks for base64 by itself."""
    return {"query": _QUERY, "documents": texts} if reranks else {"input": texts, "encoding_format": "base64"}


def load_peer(model: str, reranks: bool) -> Callable[[list[str]], Any]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if not reranks:
        return SentenceTransformer(model, device="cpu").encode
    scorer = CrossEncoder(model, device="cpu")
    return lambda texts: scorer.predict([(_QUERY, text) for text in texts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rerank", action="store_true", help="the model is a reranker")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of the number of texts")
    options, flags = parser.parse_known_args()
    path, draw = "/v1/rerank" if options.rerank else "/v1/embeddings", random.Random(0)
    command, first = servers.stopline(options.model, *flags), make_body(["Hello"], options.rerank)

    with servers.running(command, options.model, path=path, **first) as server:
        peer = load_peer(options.model, options.rerank)
        peer(_WORDS)
        for label, (least, most, size, count) in WORKLOADS.items():
            ours, theirs = [], []
            for _ in range(options.repeats):
                lengths = [draw.randint(least, most) for _ in range(int(count * options.scale))]
                texts = [" ".join(draw.choices(_WORDS, k=length)) for length in lengths]
                bodies = [make_body(texts[i : i + size], options.rerank) for i in range(0, len(texts), size)]
                started = time.perf_counter()
                peer(texts)
                between = time.perf_counter()
                asyncio.run(send_all(server.url + path, bodies))
                theirs.append(len(texts) / (between - started))
                ours.append(len(texts) / (time.perf_counter() - between))
            speeds = f"{statistics.median(ours):.0f} against {statistics.median(theirs):.0f} texts a second"
            print(f"{label:<26}{spread(ratios(ours, theirs)):<22}{speeds}", flush=True)


if __name__ == "__main__":
    main()
