"""Answers a Parquet dataset's `prompt` column with a running Stopline, on its spare capacity.

python docs/examples/ray_data.py s3://bucket/prompts s3://bucket/answers
"""

import asyncio
import sys

import ray
from ray import serve

MAX_TRIES = 8


class Answerer:
    """Ray Data runs several of its calls at once, so the engines never wait for the next rows."""

    def __init__(self, application: str, fields: dict):
        self._llm = serve.get_app_handle(application)
        self._fields = {"service_tier": "flex", **fields}

    async def __call__(self, rows: dict):
        answers = await asyncio.gather(*(self._answer(str(prompt)) for prompt in rows["prompt"]))
        texts, errors = zip(*answers, strict=True)
        yield {**rows, "answer": list(texts), "error": list(errors)}

    async def _answer(self, prompt: str) -> tuple[str, str]:
        request = {"messages": [{"role": "user", "content": prompt}], **self._fields}
        tries = 0
        while True:
            try:
                return (await self._llm.generate.remote(request))["text"], ""
            except ValueError as error:  # this row is at fault
                return "", str(getattr(error, "cause", error))
            except RuntimeError:  # the server is full, or an engine is starting
                if (tries := tries + 1) == MAX_TRIES:
                    raise
                await asyncio.sleep(2**tries)


def answer(prompts: ray.data.Dataset, application: str = "default", **fields) -> ray.data.Dataset:
    """Adds the columns `answer` and `error`. `fields` go into each request, as `max_tokens` does."""
    return prompts.map_batches(
        Answerer,
        fn_constructor_args=(application, fields),
        batch_size=128,
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=0,  # it only waits
    )


if __name__ == "__main__":
    ray.init("auto")
    answer(ray.data.read_parquet(sys.argv[1]), max_tokens=256).write_parquet(sys.argv[2])
