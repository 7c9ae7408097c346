"""The choice of path, the checks, the profiling run and what happens when a capture fails."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from stopline.deployments.engine.pytorch.cache import cuda
from stopline.deployments.engine.pytorch.cache.layout import Shape
from stopline.deployments.engine.pytorch.kernels.cuda import flash, sampling
from stopline.deployments.engine.pytorch.loading import startup
from stopline.deployments.engine.pytorch.loading.cuda import check, profiling
from stopline.deployments.engine.pytorch.loading.cuda.check import check_attention
from stopline.deployments.engine.pytorch.loading.cuda.choice import takes_triton_path
from stopline.deployments.engine.pytorch.loading.network import choose_dtype
from stopline.deployments.engine.pytorch.models.cuda import fusions
from stopline.deployments.engine.pytorch.models.cuda.graphs import CudaRecorder, list_shapes
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk
from stopline.deployments.messages.errors import StartupError
from tests.support.cuda import DEVICE, models, references

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save("llama", tmp_path_factory.mktemp("dense"))


@pytest.fixture
def choose(folder, monkeypatch):
    def choose(capability=(9, 0), **engine):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        spec = models.make_spec(folder, **{"device": "cuda", "gpu_path": "auto", **engine})
        return takes_triton_path(RankContext(spec, folder, Ranks(), torch.device("cuda"), 0))

    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    return choose


def test_a_gpu_takes_the_triton_path_unless_told_not_to(choose, caplog):
    assert choose()
    assert not choose(gpu_path="plain")
    assert not caplog.text


def test_a_gpu_that_cannot_says_why(choose, caplog, monkeypatch):
    assert not choose((7, 5))
    assert "compute capability is below 8.0" in caplog.text
    monkeypatch.setitem(sys.modules, "triton", None)
    assert not choose()
    assert "Triton does not start" in caplog.text


@pytest.mark.parametrize(
    "engine",
    [{"gpu_path": "triton"}, {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8", "gpu_path": "plain"}],
)
def test_a_setting_that_needs_the_triton_path_is_never_ignored(choose, engine):
    with pytest.raises(StartupError, match="=".join(next(iter(engine.items())))):
        choose((7, 5), **engine)


def test_a_kernel_that_fails_ends_the_start(folder, monkeypatch):
    monkeypatch.setattr(check, "check_attention", mock.Mock())
    monkeypatch.setattr(sampling, "edit", mock.Mock())
    with pytest.raises(StartupError, match=r"sampling kernels .* disagree\. Try gpu_path=plain\.$"):
        models.load(models.make_spec(folder))


def test_the_check_notices_attention_that_is_a_little_off(monkeypatch):
    def attend(layer, *rest, right=cuda.attend_whole):
        right(layer._replace(scoring=layer.scoring._replace(window=140)), *rest)

    monkeypatch.setattr(cuda, "attend_whole", attend)
    with pytest.raises(StartupError, match="attention kernel is off"):
        check_attention([references.make_layer((1, 1))], torch.float16, torch.float16, DEVICE)


def test_fusions_that_change_the_logits_are_dropped(folder, monkeypatch, caplog):
    monkeypatch.setattr(
        fusions._Merged,
        "forward",
        lambda self, index, x: x[..., :1].expand(*x.shape[:-1], self._sizes[index]),
    )
    with mock.patch.multiple(check, check_attention=mock.Mock(), check_sampling=mock.Mock()):
        model = models.load(models.make_spec(folder, cuda_graphs=False, kv_cache_memory="1MiB"))
    assert not model.is_fused
    assert "The fused kernels are not used" in caplog.text


@pytest.mark.parametrize(
    ("module", "is_fused"),
    [(torch.nn.RMSNorm(24, 1e-5), True), (torch.nn.LayerNorm(24, bias=False), False)],
    ids=["rms", "layer"],
)
def test_only_a_norm_that_the_kernel_matches_is_fused_and_only_meanwhile(module, is_fused):
    with torch.no_grad(), fusions.Fusions([module.to(DEVICE)]).applied():
        assert ("forward" in vars(module)) == is_fused
    assert "forward" not in vars(module)


def test_a_model_that_waits_for_the_device_runs_eagerly(folder, caplog):
    def load_network(*arguments, load=startup.load_network):
        network = load(*arguments)
        network.module.lm_head.register_forward_hook(
            lambda _, inputs, logits: logits + 0 * logits.sum().item()
        )
        return network

    with models.skipping_checks(), mock.patch.object(startup, "load_network", load_network):
        model = models.load(models.make_spec(folder))
    assert "Could not capture a CUDA graph" in caplog.text
    assert "no graphs" in model.description
    with torch.no_grad():
        expected = model.network.run_plainly([4, 5])
    torch.testing.assert_close(model.forward([Chunk([4, 5], 0, [0], 2)]), expected, atol=1e-4, rtol=0)


def test_every_decode_batch_and_small_step_has_a_graph_with_little_padding():
    shapes = list_shapes(max_batch_size=200, max_batch_tokens=8192)
    for size in range(1, 201):
        padded = next(each for each in shapes if each.holds(Shape.for_decoding(size)))
        assert padded.is_decode
        assert padded.tokens < min(2 * size, size + 32)
    for lengths in ([512], [18] * 28, [17] * 7 + [1] * 193, [129, 129, 129, 1]):
        shape = Shape.of([Chunk([0] * length, 0, [], 1) for length in lengths], [])
        assert any(each.holds(shape) for each in shapes)


def test_a_full_batch_with_drafts_has_a_graph():
    shape = Shape.of([Chunk([0] * 7, 0, [], 7)] * 64, [])
    assert any(each.holds(shape) for each in list_shapes(64, 8192, draft_tokens=6))


def test_each_recorder_has_its_own_stream():
    with mock.patch.multiple(torch.cuda, Stream=object, graph_pool_handle=object):
        assert CudaRecorder()._stream is not CudaRecorder()._stream


@pytest.mark.parametrize(
    ("device", "capability", "dtype"),
    [("cuda", (9, 0), torch.bfloat16), ("cuda", (7, 5), torch.float32), ("cpu", (9, 0), torch.float32)],
)
def test_a_float32_checkpoint_takes_bfloat16_on_a_gpu_that_has_it(monkeypatch, device, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for asked, expected in (("auto", dtype), ("float32", torch.float32)):
        context = RankContext(models.make_spec("unused", dtype=asked), None, Ranks(), torch.device(device), 0)
        assert choose_dtype(context, torch.float32, {}) == expected


def test_a_model_with_state_is_also_profiled_on_many_prompts_of_one_length():
    spec = models.make_spec("unused", max_batch_size=64, max_batch_tokens=512)
    assert [len(chunk.token_ids) for chunk in profiling.make_widest_step(spec)] == [8] * 64


@pytest.mark.parametrize(("num_sequences", "num_tokens"), [(64, 8192), (1, 100), (4, 8192), (64, 20)])
def test_the_profiled_step_is_as_large_as_the_scheduler_can_make_one(num_sequences, num_tokens):
    spec = models.make_spec("unused", max_batch_size=num_sequences, max_batch_tokens=num_tokens)
    chunks = profiling.make_largest_step(spec, has_state=False)
    shape = Shape.of(chunks, [])
    assert len(chunks) == min(num_sequences, num_tokens)
    assert shape.tokens == min(num_tokens, num_sequences * spec.max_seq_len)
    assert shape.rows == min(shape.tokens, len(chunks) + 256)


def test_the_cache_gets_what_is_free_while_the_largest_step_holds_its_memory(folder):
    spec = models.make_spec(folder, max_batch_size=2)
    with models.skipping_checks():
        model = models.load(spec)
    model.allocate(Capacity(num_blocks=4))
    driver = SimpleNamespace(free=0)

    def forward(chunks, run=model.forward):
        driver.free -= 1000 * sum(len(chunk.token_ids) for chunk in chunks)
        return run(chunks)

    calls = {"empty_cache": lambda: setattr(driver, "free", 10**6), "mem_get_info": lambda: (driver.free, 0)}
    with mock.patch.multiple(torch.cuda, synchronize=mock.Mock(), **calls), torch.no_grad():
        model.forward = forward
        assert profiling.measure_free_bytes(model, spec) == 10**6 - 24_000 + 4 * model.block_bytes
        model.forward = mock.Mock(side_effect=torch.OutOfMemoryError())
        with pytest.raises(StartupError, match="lower max_batch_tokens"):
            profiling.measure_free_bytes(model, spec)


def paged_varlen_attn(query, keys, values, query_starts, key_starts, most_queries, most_keys, **options):
    """`torch.nn.attention.varlen.varlen_attn` with a block table, as its documentation has it."""
    assert (key_starts, options["window_size"], options["enable_gqa"]) == (None, (-1, 0), True)
    assert {each.dtype for each in (query_starts, options["seqused_k"], options["block_table"])} == {
        torch.int32
    }
    layer = references.make_layer((query.shape[1], keys.shape[2]), (keys.shape[3], values.shape[3]))
    assert options["scale"] == layer.scoring.scale
    outputs = []
    for index, queries in enumerate(query.split(query_starts.diff().tolist())):
        blocks, count = options["block_table"][index], options["seqused_k"][index]
        assert len(queries) <= most_queries
        assert count <= most_keys
        context = (each[blocks].flatten(0, 1)[:count].cpu() for each in (keys, values))
        outputs.append(references.attend_plainly(layer, queries.cpu(), *context))
    return torch.cat(outputs).to(query)


def test_torchs_kernel_gets_the_prompts_of_the_layers_that_it_takes(monkeypatch):
    kernel = mock.Mock(side_effect=paged_varlen_attn)
    monkeypatch.setattr(flash, "find_kernel", lambda device: kernel)
    layers = [
        references.make_layer(),
        references.make_layer(sinks=True),
        references.make_layer(window=BLOCK_SIZE),
    ]
    references.check_attention(layers[0], 0, torch.float16, longest=20)
    assert kernel.call_count == 2  # once to ask
    assert flash.Flash(layers, torch.float16, DEVICE).layers == {0}
    kernel.side_effect = RuntimeError("Paged KV cache block size must be divisible by 256")
    assert not flash.Flash(layers, torch.float16, DEVICE).layers
