"""The C kernels, for each instruction set that this machine runs."""

import copy
import functools
import platform
import subprocess
from itertools import pairwise, product
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from stopline.deployments.engine.pytorch import runner
from stopline.deployments.engine.pytorch.cache.plain import TorchCache
from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer, Scoring
from stopline.deployments.engine.pytorch.kernels.cpu import library as libraries
from stopline.deployments.engine.pytorch.kernels.cpu.attention import NativeCache
from stopline.deployments.engine.pytorch.kernels.cpu.library import (
    PORTABLE,
    build_library,
    list_instruction_sets,
    load_library,
)
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Arena, Format, PackedLinear
from stopline.deployments.engine.pytorch.kernels.cpu.probe import find_difference
from stopline.deployments.engine.scheduling.batch import Capacity, Chunk
from stopline.deployments.messages.errors import StartupError
from tests.support import tiny_models
from tests.support.tiny_models import SEQUENCES, make_spec, run_steps, save_checkpoint


@pytest.fixture(params=list_instruction_sets())
def library(request, monkeypatch):
    library = build_library(request.param)
    monkeypatch.setattr(libraries, "_choose", lambda _compiler: library)
    return library


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A case's folder and transformers' logits."""

    @functools.cache
    def save(case, **changes):
        folder = tmp_path_factory.mktemp(case)
        return folder, save_checkpoint(case, folder, **changes)

    return save


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 70), (2100, 300)])
def test_products_and_rows(library, dtype, outputs, inputs):
    # The scales reach float16's subnormals.
    weight = (randn(outputs, inputs) * torch.logspace(0, -7, inputs)).to(dtype)
    bias = randn(outputs)
    linear = PackedLinear(weight, bias, Format.of(dtype), library, Arena())
    assert torch.equal(linear.rows(torch.arange(outputs)), weight.float())
    for rows in range(1, 19):
        x = randn(rows, inputs)
        torch.testing.assert_close(linear(x), x @ weight.float().T + bias, atol=2e-5, rtol=0)


def test_kernels_match_the_portable_ones(library):
    assert find_difference(library, build_library(PORTABLE)) is None


@pytest.mark.parametrize(("form", "error"), [(Format.INT8, 0.006), (Format.INT4, 0.075)])
@pytest.mark.parametrize("size", [1e-4, 1, 100])
def test_quantized_weights_stay_near(library, form, error, size):
    weight = randn(70, 300) * size
    rounded = PackedLinear(weight, None, form, library, Arena()).rows(torch.arange(70))
    assert (rounded - weight).std() < error * size


@pytest.mark.parametrize("form", [Format.INT8, Format.INT4])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 70), (2100, 300)])
def test_integer_products_are_exact_where_the_input_is(library, form, outputs, inputs):
    weight = randn(outputs, inputs)
    weight[0] = 1  # the largest products, which would overflow a careless 16-bit sum
    linear = PackedLinear(weight, None, form, library, Arena())
    rounded = linear.rows(torch.arange(outputs))
    for rows in range(1, 11):
        x = (randn(rows, inputs) * 30).round().clamp(-63, 63)
        x[0] = -63
        x[:, ::32], x[:, 1::32] = 127, 0
        torch.testing.assert_close(linear(x), x @ rounded.T, atol=0.02, rtol=1e-5)
    assert not linear(torch.zeros(1, inputs)).any()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 70), (200, 300)])
def test_bfloat16_products_round_both_sides_and_add_in_float32(library, outputs, inputs):
    weight = randn(outputs, inputs)
    linear = PackedLinear(weight, None, Format.BFLOAT16_PAIRS, library, Arena())
    rounded = weight.bfloat16().float()
    assert torch.equal(linear.rows(torch.arange(outputs)), rounded)
    for rows in (*range(1, 11), 19):
        x = randn(rows, inputs)
        torch.testing.assert_close(linear(x), x.bfloat16().float() @ rounded.T, atol=1e-4, rtol=0)


def test_bfloat16_is_refused_where_it_would_only_be_slower(saved, monkeypatch):
    monkeypatch.setattr(load_library(), "has_bfloat16", False)
    with pytest.raises(StartupError, match="quantization=bfloat16 needs a processor"):
        runner.load_model(make_spec(saved("qwen3")[0], quantization="bfloat16"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("window", [None, 600])
def test_attention_over_several_spans_is_torchs(library, dtype, window):
    layers, capacity = [AttentionLayer(6, 2, 24, 24, Scoring(0.3, window, None))], Capacity(80)
    caches = (
        NativeCache(layers, capacity, dtype, library),
        TorchCache(layers, capacity, dtype, torch.device("cpu")),
    )
    for start, end in pairwise([0, 1020, 1030, 1031, 1200, 1201]):
        chunk = Chunk([0] * (end - start), start, list(reversed(range(80))), 0)
        query, key, value = randn(end - start, 10, 24).split([6, 2, 2], dim=1)
        value[0, 0, 0] *= 1e7 if start == 1200 else 1  # beyond float16, where it must stay finite
        found, expected = (cache.begin_step([chunk])(0, query, key, value) for cache in caches)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("case", ["qwen3", "qwen3_moe", "gemma2", "glm4", "gpt2"])
def test_whole_models(library, saved, case):
    folder, reference = saved(case)
    torch.testing.assert_close(run_steps(runner.load_model(make_spec(folder))), reference, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("qwen2", {}),
        ("qwen2", {"quantization": "int8", "kv_cache_dtype": "float16"}),
        ("qwen2", {"quantization": "bfloat16"}),
        ("qwen3_moe", {"quantization": "int4"}),
    ],
    ids=str,
)
def test_neither_chunks_nor_neighbours_nor_threads_change_a_bit(library, saved, monkeypatch, case, settings):
    monkeypatch.setattr(library, "has_bfloat16", True)
    folder, _ = saved(case, sliding_window=540, max_position_embeddings=1200)
    model = runner.load_model(make_spec(folder, 1200, **settings))
    assert "fused" in model.description
    ids, blocks = SEQUENCES[0] * 15, list(range(10, 90))
    alone = model.forward([Chunk(ids, 0, blocks, len(ids))]).clone()
    pieces = []
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        for start, end in pairwise([0, 1, 2, 50, 127, 130, 131, 510, 514, 515, 1045, 1055, 1124, 1125]):
            neighbour = Chunk(SEQUENCES[1][: 1 + start % 7], 0, [0], 0)
            pieces.append(
                model.forward([neighbour, Chunk(ids[start:end], start, blocks, end - start)]).clone()
            )
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.cat(pieces), alone)


@pytest.mark.parametrize(
    "chunk", [Chunk([1] * 17, 0, [0], 1), Chunk([1], 0, [10**6], 1), Chunk([1], 0, [0], 2)]
)
def test_a_chunk_that_points_outside_is_refused(saved, chunk):
    with pytest.raises(ValueError):
        runner.load_model(make_spec(saved("qwen3")[0])).forward([chunk])


def test_a_mixture_is_the_same_when_threads_stall(library, saved):
    model = runner.load_model(make_spec(saved("qwen3_moe")[0]))
    alone, threads = run_steps(model), torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        assert all(torch.equal(run_steps(model), alone) for _ in range(3))
    finally:
        torch.set_num_threads(threads)


def test_a_missing_compiler_is_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert load_library() is None
    assert "no-such-compiler" in caplog.text


def test_wrong_kernels_are_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(libraries, "list_instruction_sets", lambda: ["wrong", PORTABLE])
    portable = build_library(PORTABLE)
    wrong = copy.copy(portable)
    wrong.linear = lambda matrix, x, num_rows, y: portable.linear(matrix, x, max(1, num_rows - 1), y)
    monkeypatch.setitem(libraries.INSTRUCTION_SETS, "wrong", ())
    monkeypatch.setattr(libraries, "_run", lambda _: "")
    monkeypatch.setattr(libraries, "Library", Mock(side_effect=[OSError, wrong, portable, portable]))
    assert libraries._choose.__wrapped__("cc") is portable
    assert "The wrong kernels are not used" in caplog.text


@pytest.mark.skipif(list_instruction_sets() == [PORTABLE], reason="needs AVX2")
def test_vnni_and_amx_under_emulation_change_no_bit(monkeypatch):
    name = "AVX-512" if "AVX-512" in list_instruction_sets() else "AVX2"
    plain = build_library(name)
    header = Path(tiny_models.__file__).with_name("emulated.h")
    monkeypatch.setattr(libraries, "_FLAGS", (*libraries._FLAGS, "-O1", "-include", str(header)))
    monkeypatch.setattr(libraries, "build_library", lambda _portable: plain)
    emulated = build_library(name)
    for form, rows in product([Format.INT8, Format.INT4], [3, 9, 16, 37]):
        linears = [PackedLinear(randn(70, 100), None, form, each, Arena()) for each in (plain, emulated)]
        assert torch.equal(*(linear(randn(rows, 100)) for linear in linears))
    paired = PackedLinear(randn(70, 100), None, Format.BFLOAT16_PAIRS, emulated, Arena())
    assert torch.equal(paired(randn(19, 100))[:1], paired(randn(19, 100)[:1]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("name", ["AMX", "AVX-VNNI"])
def test_kernels_for_newer_processors_compile(tmp_path, name):
    flags = [f"-m{feature}" for feature in libraries.INSTRUCTION_SETS[name]]
    sources = [libraries._SOURCES / file for file in ("matmul.c", "amx.c", "draw.c")]
    subprocess.run(["cc", *flags, "-fopenmp", "-Wall", "-Werror", "-c", *sources], cwd=tmp_path, check=True)
    assert (tmp_path / "matmul.o").exists()


@pytest.mark.parametrize("form", [Format.BFLOAT16, Format.INT8])
def test_a_task_taken_from_a_stalled_thread_gives_the_same_product(library, form):
    """With more threads than cores, some lose theirs in the middle of a task."""
    draw = torch.Generator().manual_seed(0)
    layer = PackedLinear(torch.randn(2048, 1024, generator=draw), None, form, library, Arena())
    inputs = torch.randn(4, 300, 1024, generator=draw)
    alone = [layer(x) for x in inputs]
    threads = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        crowded = [layer(x) for x in inputs]
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, alone, crowded))
