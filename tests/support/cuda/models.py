"""Tiny models on the Triton path. The interpreter's time goes by the number of layers and heads."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from benchmarks.architectures import load_reference, measure_error
from benchmarks.tiny_configs import MAX_SEQ_LEN, save_random_model
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.loading import startup
from stopline.deployments.engine.pytorch.loading.cuda import check
from stopline.deployments.engine.pytorch.models.cuda import model as cuda_model
from stopline.deployments.engine.pytorch.runner import load_model
from tests.support import tiny_models
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.cuda.watching import TapeRecorder
from tests.support.paged_model import generate, make_request

CHECKS = [(check, "check_attention"), (check, "check_sampling"), (startup, "check_against_plain")]
_ENGINE = {"gpu_path": "triton", "dtype": "float32", "max_batch_size": 4, "max_batch_tokens": 24}


def save(model_type, folder, **changes):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_random_model(model_type, folder, **sizes | changes)
    return folder


def make_spec(folder, **engine):
    return tiny_models.make_spec(folder, MAX_SEQ_LEN, **{"device": DEVICE.type, **_ENGINE, **engine})


def load(spec, recorder=TapeRecorder):
    with mock.patch.object(cuda_model, "Recorder", recorder):
        return load_model(spec)


@contextmanager
def skipping_checks():
    """Interpreted, they take longer than the tests, which prove more."""
    with ExitStack() as stack:
        for owner, name in [] if ON_GPU else CHECKS:
            stack.enter_context(mock.patch.object(owner, name))
        yield


async def measure_answers(model, spec):
    """The largest error in a logprob, of a prompt that comes in chunks and one that decodes beside it."""
    prompts = [[5], list(range(3, 46))]
    requests = [
        make_request(prompt, 4 - index, temperature=1, seed=1, logprobs=0)
        for index, prompt in enumerate(prompts)
    ]
    answers = await generate(PyTorchBackend(model, spec), *requests)
    assert [len(answer.logprobs) for answer in answers] == [4, 3]
    results = [
        (prompt + answer.token_ids, [each.value for each in answer.logprobs])
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return measure_error(load_reference(spec.model.model), results)
