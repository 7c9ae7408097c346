"""Loading: precisions, the forms that checkpoints come in, and what is wrong with some."""

import json
from itertools import pairwise

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from stopline.deployments.engine.pytorch.kernels.cpu.linear import PackedLinear
from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.loading import startup
from stopline.deployments.engine.pytorch.runner import Runner, load_model
from stopline.deployments.engine.pytorch.runtime import context
from stopline.deployments.engine.pytorch.support.architectures import ARCHITECTURES, Architecture
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Chunk
from stopline.deployments.messages.errors import StartupError
from tests.support.adapters import load_adapter, save_adapter
from tests.support.tiny_models import CASES, make_spec, run_steps, save_checkpoint, save_model


@pytest.fixture(params=["native", "portable"])
def any_kernels(request, monkeypatch):
    if request.param != "native":
        monkeypatch.setenv("CC", "false")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_serves(folder, reference, **engine):
    model = load_model(make_spec(folder, **engine))
    torch.testing.assert_close(run_steps(model), reference, atol=5e-5, rtol=0)
    return model


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_keep_the_checkpoints_precision(tmp_path, any_kernels, dtype):
    reference = save_checkpoint("llama-biased", tmp_path, getattr(torch, dtype))
    assert f" {dtype} " in assert_serves(tmp_path, reference).description


def test_dtype_rounds_the_weights(tmp_path):
    rounded = save_checkpoint("gpt2", tmp_path / "narrow", torch.bfloat16)
    save_checkpoint("gpt2", tmp_path / "wide", torch.float32)
    wide, narrow = (load_model(make_spec(tmp_path / "wide", dtype=dtype)) for dtype in ("auto", "bfloat16"))
    assert narrow.weight_bytes < 0.6 * wide.weight_bytes
    assert (run_steps(narrow) - rounded).abs().mean() < 0.02


@pytest.mark.parametrize("case", ["llama", "phi3", "gpt2"])
def test_int8_stays_near(tmp_path, case):
    reference = save_checkpoint(case, tmp_path)
    error = run_steps(load_model(make_spec(tmp_path, quantization="int8"))) - reference
    assert 0 < error.std() < 0.05 * reference.std()


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_weight_bytes_are_those_that_the_kernels_read(tmp_path, quantization):
    sizes = {"vocab_size": 2048, "hidden_size": 192, "intermediate_size": 256, "num_key_value_heads": 6}
    save_checkpoint("llama", tmp_path, **sizes)
    model = load_model(make_spec(tmp_path, quantization=quantization))
    modules, count = list(model.network.module.modules()), model.network.kernels.library.packed_bytes
    packed = [each for each in modules if isinstance(each, PackedLinear)]
    assert not any("weight" in vars(each) for each in packed)  # which would be a second copy, in float32
    assert model.weight_bytes == pytest.approx(sum(count(each.matrix) for each in packed), rel=0.01)


def test_int8_without_a_compiler_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    save_checkpoint("llama", tmp_path)
    with pytest.raises(StartupError, match="quantization=int8 needs a C compiler"):
        load_model(make_spec(tmp_path, quantization="int8"))


@pytest.mark.parametrize("case", ["llama", "mistral"])
def test_a_long_context_in_any_chunks(tmp_path, any_kernels, case):
    save_checkpoint(
        case, tmp_path, max_position_embeddings=1024, sliding_window=150 if case == "mistral" else None
    )
    ids = torch.randint(100, (700,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(ids[None]).logits[0]
    model = load_model(make_spec(tmp_path, 1024))
    blocks = list(range(60, 0, -1))
    for cuts in ([0, 700], [0, 127, 128, 129, 699, 700]):
        chunks = [Chunk(ids[start:end].tolist(), start, blocks, end - start) for start, end in pairwise(cuts)]
        logits = torch.cat([model.forward([chunk]) for chunk in chunks])
        torch.testing.assert_close(logits, reference, atol=2e-4, rtol=0)


def test_a_blocks_earlier_contents_do_not_matter(tmp_path, any_kernels):
    reference = save_checkpoint("mistral", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    unused = 130
    tensors["model.embed_tokens.weight"] = torch.cat(
        [tensors["model.embed_tokens.weight"], torch.full((1, 72), torch.nan).bfloat16()]
    )
    tensors["lm_head.weight"] = torch.cat([tensors["lm_head.weight"], tensors["lm_head.weight"][unused:]])
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, vocab_size=unused + 2)
    model = load_model(make_spec(tmp_path))
    poison = Chunk([unused + 1] * 10 * BLOCK_SIZE, 0, list(range(10)), 1)
    assert model.forward([poison]).isnan().all()
    torch.testing.assert_close(run_steps(model)[:, :-1], reference, atol=5e-5, rtol=0)


def test_a_checkpoint_in_several_files(tmp_path):
    save_checkpoint("qwen2", tmp_path / "whole")
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(tmp_path / "whole"), dtype=torch.float32
    )
    reference = save_model(model, tmp_path / "split", torch.bfloat16, max_shard_size="40KB")
    assert len(list((tmp_path / "split").glob("*.safetensors"))) > 2
    assert_serves(tmp_path / "split", reference)


def test_gemma3_is_served_without_its_vision_tower(tmp_path):
    save_checkpoint("gemma3", tmp_path / "text")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = json.loads((tmp_path / "text" / "config.json").read_text()) | {"dtype": "float32"}
    model = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision)).float()
    assert_serves(tmp_path / "both", save_model(model, tmp_path / "both", torch.bfloat16))


def test_the_cache_takes_no_memory_until_it_is_used(tmp_path, any_kernels):
    save_checkpoint("llama", tmp_path)
    before = psutil.Process().memory_info().rss
    model = load_model(make_spec(tmp_path, kv_cache_memory="512MiB", max_batch_size=10_000))
    run_steps(model)
    assert model.capacity.num_blocks == 512 * 2**20 // model.block_bytes
    assert psutil.Process().memory_info().rss - before < 128 * 2**20


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            {"intermediate_size": 100},
            r"proj.weight has shape \[.*101.*\], but config.json implies \[.*100.*\]",
        ),
        ({"num_hidden_layers": 3}, "no tensor (model.)?layers.2"),
        ({"hidden_act": "nonesuch"}, "transformers cannot build the model.*nonesuch"),
        ({"model_type": "t5"}, "causal decoders only"),
    ],
)
def test_a_config_that_does_not_match(tmp_path, changes, reason):
    save_checkpoint("llama", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=reason):
        load_model(make_spec(tmp_path))


def test_a_truncated_file(tmp_path):
    save_checkpoint("llama", tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match="Cannot read the weights"):
        load_model(make_spec(tmp_path))


def test_weights_that_do_not_fit(tmp_path, monkeypatch):
    save_checkpoint("llama", tmp_path)
    monkeypatch.setattr(context, "free_bytes", lambda device, num_local_ranks: 1000)
    with pytest.raises(StartupError, match="A rank's weights take"):
        load_model(make_spec(tmp_path))


def test_a_fused_model_that_disagrees_with_transformers_is_not_used(tmp_path, monkeypatch, caplog):
    reference = save_checkpoint("llama", tmp_path)
    assert "fused" in assert_serves(tmp_path, reference).description
    monkeypatch.setitem(ARCHITECTURES, "llama", Architecture(interleaves_rotary=True))
    assert "fused" not in assert_serves(tmp_path, reference).description
    assert "The fused kernels are not used" in caplog.text and "plain forward disagree" in caplog.text


@pytest.mark.parametrize("case", ["llama", "llama-biased", "gemma3", "gpt2"])
def test_a_loaded_model_does_not_follow_its_files(tmp_path, any_kernels, case):
    reference = save_checkpoint(case, tmp_path)
    model = load_model(make_spec(tmp_path))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    torch.testing.assert_close(run_steps(model), reference, atol=5e-5, rtol=0)


@pytest.mark.parametrize("case", ["llama-biased", "gemma2", "gpt2"])
def test_16_bit_arithmetic_as_on_a_gpu_stays_near(tmp_path, monkeypatch, case):
    reference = save_checkpoint(case, tmp_path)
    monkeypatch.setattr(startup, "choose_kernels", lambda rank, dtype: Kernels(rank.device, dtype, dtype))
    model = load_model(make_spec(tmp_path))
    logits, network = run_steps(model), model.network
    assert {parameter.dtype for parameter in network.module.parameters()} == {torch.bfloat16}
    assert logits.dtype == torch.float32
    assert 0 < (logits - reference).std() < 0.05 * reference.std()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", CASES)
def test_on_cuda(tmp_path, case):
    reference = save_checkpoint(case, tmp_path, torch.float32)
    logits = run_steps(load_model(make_spec(tmp_path, device="cuda")))
    torch.testing.assert_close(logits.cpu(), reference, atol=1e-3, rtol=0)


def test_an_adapter_that_overflows_spoils_no_block_for_its_next_holder(tmp_path, any_kernels):
    reference = save_checkpoint("llama", tmp_path)
    save_adapter(tmp_path, tmp_path / "adapter", spread=1e30)
    model = Runner(load_model(make_spec(tmp_path, lora_root=str(tmp_path))))
    digest = load_adapter(model, tmp_path / "adapter")
    chunks = [Chunk([3] * BLOCK_SIZE, 0, [block], 1, adapter=digest) for block in range(10)]
    assert model.forward(chunks).isnan().all()
    torch.testing.assert_close(run_steps(model), reference, atol=5e-5, rtol=0)
