"""Quantized checkpoints give the logits of the floats that they stand for, or are refused by name."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from stopline.deployments.engine.pytorch import launch
from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.quantized.cpu import CpuProduct
from stopline.deployments.engine.pytorch.quantized.matrix import CodeType
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.engine.pytorch.support.architectures import ARCHITECTURES
from stopline.deployments.messages.errors import StartupError
from tests.support.quantized import CASES, describe, random_matrix, save_quantized
from tests.support.tiny_models import make_spec, run_steps


def load(folder):
    return load_model(make_spec(folder, dtype="float32", kv_cache_memory="1MiB"))


@pytest.mark.parametrize("case", CASES)
def test_weights_stay_packed_and_mean_what_their_format_says(case, tmp_path):
    expected = save_quantized(case, tmp_path)
    model = load(tmp_path)
    torch.testing.assert_close(run_steps(model), expected, atol=2e-4, rtol=0)
    assert "packed in" in model.description and "widened" not in model.description
    assert ("fused" in model.description) == (CASES[case][0] in ARCHITECTURES)


@pytest.mark.parametrize("case", ["awq-experts", "mxfp4"])
def test_without_a_kernel_the_log_says_to_what_size_they_were_widened(case, tmp_path, monkeypatch, caplog):
    expected = save_quantized(case, tmp_path)
    packed = load(tmp_path)
    monkeypatch.setenv("CC", "false")
    model = load(tmp_path)
    torch.testing.assert_close(run_steps(model), expected, atol=2e-4, rtol=0)
    assert re.search(r"weights that have no kernel here were widened to 0\.\d MiB", caplog.text)
    assert "widened to" in model.description and packed.weight_bytes < 0.6 * model.weight_bytes


def test_a_kernel_that_fails_its_trial_is_not_used(tmp_path, monkeypatch, caplog):
    expected, forward = save_quantized("awq", tmp_path), CpuProduct.forward
    monkeypatch.setattr(CpuProduct, "forward", lambda self, x: forward(self, x) * 1.01)
    torch.testing.assert_close(run_steps(load(tmp_path)), expected, atol=2e-4, rtol=0)
    assert "kernel for UINT4 weights is not used" in caplog.text


def test_a_quantized_table_is_widened_and_activations_are_named(tmp_path, caplog):
    save_quantized("fp8-tensor", tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    codes = tensors["model.embed_tokens.weight"].to(torch.float8_e4m3fn)
    save_file(tensors | {"model.embed_tokens.weight": codes.float() * 2}, path)
    expected = run_steps(load(tmp_path))
    scale = {"model.embed_tokens.weight_scale": torch.tensor(2.0)}
    save_file(tensors | {"model.embed_tokens.weight": codes} | scale, path)
    describe(tmp_path, {"quant_method": "fp8", "activation_scheme": "static"})
    model = load(tmp_path)
    torch.testing.assert_close(run_steps(model), expected)
    assert re.search("packed in .* and widened to", model.description)
    assert "activation_scheme is not applied" in caplog.text


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method=bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "version=gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt=e5m2"),
        ({"quant_method": "compressed-tensors", "transform_config": {"u": {}}}, "transform_config"),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparse-24",
        ),
    ],
)
def test_other_ways_are_refused_before_the_weights_are_fetched(tmp_path, description, message):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    describe(tmp_path, description)
    spec = make_spec(tmp_path)
    with pytest.raises(StartupError, match=message):
        launch.check(spec.model, spec.engine, None)


@pytest.mark.parametrize(
    ("case", "ending", "change", "message"),
    [
        ("awq", "o_proj.qzeros", None, "no tensor .*o_proj.qzeros"),
        ("awq", "o_proj.scales", lambda scales: scales[:, 8:], r"o_proj.qweight of shape \[64, 8\]"),
        ("gptq-act-order", "o_proj.g_idx", None, "desc_act and no tensor"),
        ("gptq-act-order", "o_proj.g_idx", lambda groups: groups + 1, "o_proj.g_idx"),
        ("fp8-tensor", "o_proj.weight_scale", None, "o_proj.weight of shape .* in float8_e4m3fn"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, case, ending, change, message):
    save_quantized(case, tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    tensor = tensors.pop(name := f"model.layers.0.self_attn.{ending}")
    save_file(
        tensors | ({name: change(tensor).contiguous()} if change else {}), tmp_path / "model.safetensors"
    )
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("kind", CodeType)
def test_the_cpu_kernel_on_every_code_and_odd_sizes(kind):
    """A row's result is the same to the bit beside any others."""
    for groups in (torch.arange(300) // 48, torch.arange(20, 321) // 160, torch.randperm(90) // 32):
        matrix, x = random_matrix(kind, 70, groups), torch.randn(101, len(groups))
        product = CpuProduct(load_library(), matrix.pack())
        expected = x @ matrix.widen().T
        assert (product(x) - expected).abs().max() < 1e-5 * expected.abs().max()
        assert product(x)[97:98].equal(product(x[97:98]))
