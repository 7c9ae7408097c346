"""A fixed set of chats with pictures, and a way to run them on an engine."""

import asyncio

import pytest
from msgspec.structs import replace

from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.messages import ChatPrompt, ImagePart, Request, Sampling
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess.preparer import Preparer
from tests.support.image_models import as_url, noise

NUM_TOKENS = 6
ENGINE = {"max_batch_size": 4, "max_batch_tokens": 21}
_OPENING = "Some words that fill two blocks: "
# The second and the third differ only in their pixels. The last is the second's next turn.
CHATS = [
    [["No picture here."]],
    [[_OPENING, noise(0), "What is it?"]],
    [[_OPENING, noise(1), "What is it?"]],
    [[noise(2, 17, 50), noise(0), "and", noise(3, 64, 64)]],
    [[_OPENING, noise(0), "What is it?"], ["A dog."], [noise(4), "This?"]],
]


def make_preparer(folder, limits=None, **settings):
    model = ModelConfig(model=str(folder), **settings)
    return Preparer(model, inspect_model(model), StopConfig(), limits or Limits())


def as_part(source, field="here"):
    return ImagePart(url=source if isinstance(source, str) else as_url(source), kind="image", field=field)


def as_prompt(turns):
    def content(turn):
        parts = [each if isinstance(each, (str, ImagePart)) else as_part(each) for each in turn]
        return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts

    roles = ("user", "assistant")
    return ChatPrompt(
        messages=[{"role": roles[i % 2], "content": content(turn)} for i, turn in enumerate(turns)]
    )


def prepare(preparer, turns, count=NUM_TOKENS, **options):
    """What an engine is asked for."""
    prompt = turns if isinstance(turns, ChatPrompt) else as_prompt(turns)
    sampling = Sampling(temperature=0, logprobs=0)
    job = preparer.prepare(Request(id="", arrived_at=0, prompts=[prompt], sampling=sampling, **options))
    return replace(job, eos_token_ids=()).sequence(job.prompts[0], [], count)


async def run_together(backend, requests):
    """Each request's tokens, their logprobs, and how many of its prompt's were cached."""
    answers = [{"ids": [], "logprobs": []} for _ in requests]
    for number, request in enumerate(requests):
        if request:  # or it is submitted already
            backend.submit(number, request)
    num_open = len(requests)
    while num_open:
        for output in (await backend.step()).outputs:
            assert output.failure is None, output.failure
            answer = answers[output.sequence]
            answer["ids"] += output.token_ids
            answer["logprobs"] += [each.value for each in output.logprobs or []]
            if output.admission:
                answer["cached"] = output.admission.cached_tokens
            num_open -= output.finished
        backend.scheduler.check_integrity()
        await asyncio.sleep(0)
    return answers


def assert_same(answers, expected):
    for answer, (_, ids, logprobs) in zip(answers, expected, strict=True):
        assert answer["ids"] == ids
        assert answer["logprobs"] == pytest.approx(logprobs, abs=5e-5)


def serve_chats(model, spec):
    preparer, backend = make_preparer(spec.model.model), PyTorchBackend(model, spec)
    answers = asyncio.run(run_together(backend, [prepare(preparer, chat) for chat in CHATS]))
    backend.close()
    return answers
