"""The whole Triton path: buffers, padded shapes, graphs, kernels, the sampler and the overlap."""

import asyncio
import multiprocessing
from unittest import mock

import pytest
import torch

from benchmarks.architectures import PipeRanks
from stopline.deployments.engine.logits import rules
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.models.cuda.graphs import Recorder
from stopline.deployments.engine.pytorch.runner import Runner, load_model
from stopline.deployments.engine.pytorch.runtime import context
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from tests.support.adapters import load_adapter, save_adapter
from tests.support.cuda import ON_GPU, models
from tests.support.cuda.watching import Watcher
from tests.support.paged_model import Answer, advance, generate, make_request

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lanes that a kernel masks

WINDOWS = {"num_hidden_layers": 2, "sliding_window": 9}
KINDS = {
    "windows, sinks and biased experts": ("gpt_oss", WINDOWS),
    "experts that transformers does not route": ("llama4_text", {}),
    "latent attention": ("deepseek_v3", {"num_key_value_heads": 2}),
    "recurrent state": (
        "qwen3_5_text",
        {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ),
}
MIXED = [
    {
        "logprobs": 3,
        "temperature": 1,
        "top_p": 0.9,
        "seed": 1,
        "repetition_penalty": 1.5,
        "logit_bias": {7: 2},
        "logprobs_mode": "processed_logprobs",
    },
    {"grammar": "start: /[a-m]+/", "temperature": 2, "top_k": 5, "seed": 2, "frequency_penalty": 1},
    {"bad_token_sequences": ((9,),), "min_tokens": 9, "ending_ids": (0,), "logprobs": 0},
    {"temperature": 1, "min_p": 0.1, "seed": 3, "logprobs": 2, "logprobs_after_rules": True},
]


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return models.make_spec(models.save("llama", tmp_path_factory.mktemp("dense")))


@pytest.fixture(scope="module")
def dense(spec):
    """Loaded with all the start-up checks."""
    return models.load(spec)


@pytest.fixture(autouse=True)
def vocabulary(monkeypatch):
    pieces = [b"</s>", *(bytes([code]) for code in range(1, 131))]
    monkeypatch.setattr(
        rules, "load_vocabulary", lambda model, **_: Vocabulary(pieces, frozenset([0]), False)
    )


async def test_a_dense_model_gives_transformers_logprobs_while_steps_overlap(dense, spec):
    with mock.patch.object(dense, "forward", wraps=dense.forward) as forward:
        assert await models.measure_answers(dense, spec) < 1e-4
    assert "no graphs" not in dense.description
    assert all(chunk.token_ids[0] < 0 for chunk in forward.call_args.args[0])  # planned before it was read


@pytest.mark.parametrize("kind", KINDS)
async def test_other_kinds_of_model_do_too(tmp_path, kind):
    spec = models.make_spec(models.save(KINDS[kind][0], tmp_path, **KINDS[kind][1]), max_batch_size=2)
    with models.skipping_checks():
        model = models.load(spec)
    assert "no graphs" not in model.description
    assert await models.measure_answers(model, spec) < 1e-4


async def test_an_8_bit_cache_is_smaller_and_near(dense, spec):
    spec = models.make_spec(spec.model.model, kv_cache_dtype="fp8", cuda_graphs=False)
    with models.skipping_checks():
        model = models.load(spec)
    assert "no graphs, fp8" in model.description
    assert model.block_bytes == dense.block_bytes // 4 + 16 * 2 * 4  # and a scale for each key and value
    assert 1e-4 < await models.measure_answers(model, spec) < 0.1


@pytest.mark.skipif(ON_GPU, reason="CUDA does not survive a fork")
async def test_two_ranks_learn_each_draw_from_a_sum(tmp_path):
    spec = models.make_spec(models.save("qwen3_moe", tmp_path), max_batch_size=2)
    ends = multiprocessing.Pipe()

    def load(rank):
        ends[1 - rank].close()
        with (
            models.skipping_checks(),
            mock.patch.object(context, "join_ranks", lambda _: PipeRanks(rank, ends[rank])),
        ):
            model = models.load(spec, Recorder)
        model.sampler.rehearse(torch.arange(4.0)[None], 1)  # as the profiling run does on every rank
        return model

    def follow():
        torch.set_num_threads(1)  # nor do OpenMP's threads
        Runner(load(1)).follow()

    follower = multiprocessing.get_context("fork").Process(target=follow, daemon=True)
    follower.start()
    model = load(0)
    assert await models.measure_answers(model, spec) < 1e-4
    Runner(model).close()
    follower.join()
    assert follower.exitcode == 0


async def test_mixed_requests_get_what_each_gets_alone_from_the_cpus_sampler(dense, spec):
    requests = [
        make_request([3 + index, 9, 4], 3, prompt_logprobs=1, **each) for index, each in enumerate(MIXED)
    ]
    answers = await generate(PyTorchBackend(dense, spec), *requests)
    on_cpu = models.make_spec(spec.model.model, device="cpu", gpu_path="plain")
    plain = PyTorchBackend(load_model(on_cpu), on_cpu)
    for request, answer in zip(requests, answers, strict=True):
        [alone] = await generate(plain, request)
        assert (answer.token_ids, answer.failure) == (alone.token_ids, None)
        scores = (each.admission.prompt_logprobs + each.logprobs for each in (answer, alone))
        for found, expected in zip(*scores, strict=True):
            assert found.value == pytest.approx(expected.value, abs=1e-4)
            assert found.rank == expected.rank or expected.rank is None
            assert dict(found.top) == pytest.approx(dict(expected.top), abs=1e-4)


@pytest.mark.parametrize(("batch_size", "has_graphs"), [(1, True), (4, True), (4, False)])
async def test_a_decode_step_has_two_uploads_and_one_read_whatever_the_batch(
    dense, spec, monkeypatch, batch_size, has_graphs
):
    if not has_graphs:
        monkeypatch.setattr(dense, "graphs", {})
    backend, answers = PyTorchBackend(dense, spec), [Answer() for _ in range(batch_size)]
    for index in range(batch_size):
        backend.submit(index, make_request([3 + index], 100, **MIXED[index]))
    while backend._building:  # a grammar compiles on a thread
        await asyncio.sleep(0.01)
    while not all(answer.token_ids for answer in answers):
        await advance(backend, answers)
        assert not any(answer.has_ended for answer in answers)
    with Watcher().watching() as watcher:
        step = await backend.step()
    assert [len(output.token_ids) for output in step.outputs] == [1] * batch_size
    assert watcher.counts == {"uploads": 2, "reads": 1}  # the model's inputs, and later the sampler's


def test_a_token_may_read_the_block_that_another_completes_in_the_same_step(dense):
    ids = list(range(3, 20))
    dense.forward([Chunk(ids[:15], 0, [2], 0)])
    logits = dense.forward([Chunk(ids[16:], 16, [2, 1], 1), Chunk(ids[15:16], 15, [2], 1)])
    with torch.no_grad():
        torch.testing.assert_close(logits, dense.network.run_plainly(ids)[[16, 15]], atol=1e-4, rtol=0)


def test_a_step_with_an_adapter_leaves_the_graphs_and_matches_peft(spec, tmp_path):
    peft_model = save_adapter(spec.model.model, tmp_path / "tuned", target_modules="all-linear")
    with models.skipping_checks():
        model = Runner(
            models.load(models.make_spec(spec.model.model, lora_root=str(tmp_path), max_batch_size=2))
        )
    digest, ids = load_adapter(model, tmp_path / "tuned"), [4, 9, 7]
    with torch.no_grad():
        tuned = peft_model(torch.tensor([ids])).logits[0]
        with peft_model.disable_adapter():
            base = peft_model(torch.tensor([ids])).logits[0]
    for start, end in ((0, 2), (2, 3)):
        chunks = [
            Chunk(ids[start:end], start, [index], 1, adapter=name) for index, name in enumerate(("", digest))
        ]
        expected = torch.stack([base[end - 1], tuned[end - 1]])
        with Watcher().watching() as watcher:
            logits = model.forward(chunks)
        assert watcher.counts == {"uploads": 2}  # the inputs and the adapter's rows, and no wait
        torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=0)


def test_every_field_of_a_chunk_is_accounted_for():
    """A new one must be laid out by `CudaModel`, or else `find_obstacle` must keep it from that path."""
    known = {"token_ids", "start", "blocks", "num_logits", "window_blocks", "state", "is_long", "adapter"}
    assert set(Chunk.__struct_fields__) == known | {"shift", "image_rows"}
