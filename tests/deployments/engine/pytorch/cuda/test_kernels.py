"""`python -m benchmarks.kernels` does the same for many more shapes."""

import json
import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from stopline.deployments.engine.pytorch.cache.cuda import DeviceCache
from stopline.deployments.engine.pytorch.cache.layout import Shape
from stopline.deployments.engine.pytorch.kernels.cuda import attention, pages, sampling
from stopline.deployments.engine.pytorch.kernels.cuda.sampling import BROKEN_ROW, MASKED_ROW
from stopline.deployments.engine.pytorch.models.cuda.graphs import list_shapes
from stopline.deployments.engine.pytorch.runtime.transfer import TransferBuffer
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk
from stopline.deployments.messages import Sampling
from tests.support.cuda import DEVICE, DTYPES, ON_GPU, references
from tests.support.cuda.references import make_layer

LAYERS = {
    "grouped": {"heads": (6, 2), "sizes": (12, 12)},
    "window and sinks": {"window": 40, "sinks": True},
    "soft cap and sinks": {"softcap": 1.5, "sinks": True, "sizes": (40, 24)},
    "chunked": {"window": 24, "chunked": True},
    "latent": {"heads": (3, 1), "sizes": (40, 32), "latent": True},
}


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(LAYERS)))
def test_attention(seed, kind):
    references.check_attention(make_layer(**LAYERS[kind]), seed, DTYPES[seed % len(DTYPES)])


@pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("seed", range(12))
def test_attention_at_real_sizes(seed):
    references.check_attention(references.random_layer(seed), seed, DTYPES[1 + seed % 2], longest=3000)


def test_a_turn_whose_context_is_split_beside_a_draft():
    torch.manual_seed(0)
    layer, length = make_layer(sinks=True), 3 * attention.MIN_SPLIT_TOKENS
    cache = DeviceCache([layer], Capacity(length // BLOCK_SIZE), torch.float32, DEVICE)
    cache.min_programs, blocks = 2**30, list(range(length // BLOCK_SIZE))
    query, key, value = (torch.randn(length, heads, 16) for heads in (2, 1, 1))
    pages.write(cache.pages[0], key.to(DEVICE), value.to(DEVICE), torch.arange(length, device=DEVICE).int())
    spans, shape = [(200, 203), (length - 140, length)], Shape.for_any(192, 2, 2)
    chunks = [Chunk([0] * (end - start), start, blocks, 1) for start, end in spans]
    rows = [row for span in spans for row in range(*span)]
    attend = cache.begin_step(
        shape, *TransferBuffer(DEVICE).upload(*cache.lay_out(chunks, shape, is_eager=False))
    )
    found = attend(0, *(each[rows + [0] * (192 - len(rows))].to(DEVICE) for each in (query, key, value)))
    expected = references.attend_plainly(layer, query, key, value)[rows]
    torch.testing.assert_close(found[: len(rows)].cpu().double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("heads", [(32, 8), (8, 1)], ids=["8B", "70B on 8 ranks"])
@pytest.mark.parametrize(("num_new", "num_streams"), [(20, 0), (50, 0), (50, 60), (300, 0), (700, 0)])
def test_a_short_turn_after_a_long_prefix_has_work_for_all_of_an_h100(
    monkeypatch, heads, num_new, num_streams
):
    layer, meta, num_processors = make_layer(heads, (128, 128)), torch.device("meta"), 132
    cache = DeviceCache([layer], Capacity(1), torch.bfloat16, torch.device("cpu"))
    cache.min_programs = 2 * num_processors
    chunks = [Chunk([0] * num_new, 100_000, [0] * 6400, 1), *[Chunk([0], 0, [0], 1)] * num_streams]
    shape = Shape.of(chunks, [None])
    shape = next((each for each in list_shapes(256, 8192) if each.holds(shape)), shape)
    monkeypatch.setattr(attention, "_attend", kernel := mock.MagicMock())
    monkeypatch.setattr(attention, "_merge", mock.MagicMock())
    monkeypatch.setattr(pages, "_write", mock.MagicMock())
    tensors = [torch.empty(shape.tokens, count, 128, dtype=torch.bfloat16, device=meta) for count in heads]
    laid_out = TransferBuffer(torch.device("cpu")).upload(*cache.lay_out(chunks, shape, is_eager=False))
    cache.begin_step(shape, *laid_out)(0, *tensors, tensors[1])

    _, num_kv_heads, num_splits = kernel.__getitem__.call_args_list[0].args[0]
    launch = kernel.__getitem__.return_value.call_args_list[0]
    num_tiles = sum(
        -(-int(count) * layer.group_size // launch.kwargs["ROWS"]) for count in launch.args[7][:, 1]
    )
    assert launch.kwargs["ROWS"] == 128  # so the context is read no more often than by whole spans
    assert num_tiles * num_kv_heads * num_splits >= min(num_processors, 64 * num_tiles * num_kv_heads)


@pytest.mark.parametrize("latent", [False, True])
def test_attention_over_an_8_bit_cache(latent):
    references.check_attention(
        make_layer(sizes=(24, 20), latent=latent), 0, torch.float32, fp8=True, longest=20
    )


def test_the_8_bit_cache_holds_every_e4m3_number_exactly_and_keeps_a_nan():
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    key = codes.view(torch.float8_e4m3fn).float()[None, None].to(DEVICE)
    cache = pages.Pages.allocate(make_layer((1, 1), (len(codes), len(codes))), 1, torch.uint8, DEVICE)
    pages.write(cache, key, key.where(key != 1, math.nan), torch.ones(1, dtype=torch.int32, device=DEVICE))
    assert cache.keys[1, 0].tolist() == codes.tolist()
    assert cache.scales[1, 0].tolist() == pytest.approx([256, math.nan], nan_ok=True)


@pytest.mark.parametrize("seed", range(6))
def test_experts_norms_and_rotary_positions(seed):
    references.check_experts(seed, DTYPES[seed // 2 % len(DTYPES)])
    references.check_layers(seed, DTYPES[seed // 2 % len(DTYPES)])


@pytest.mark.parametrize("vocab_size", [13, 700, 8500])
def test_edits_and_draws_are_the_hosts(vocab_size):
    references.check_edits(vocab_size, vocab_size)
    references.check_draws(vocab_size, vocab_size, num_rows=8)


@pytest.mark.skipif(ON_GPU, reason="it counts the interpreter's calls")
@pytest.mark.parametrize(("options", "num_passes"), [({"top_k": 40}, 1), ({"top_p": 0.9}, 2)])
def test_top_k_and_top_p_usually_take_one_pass_to_find_their_floor(monkeypatch, options, num_passes):
    logits = 6 * torch.randn(1, 20_000, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(sampling, "_measure", measure := mock.Mock(wraps=sampling._measure))
    references.draw_on_device(logits, [Sampling(temperature=1, seed=1, **options)], [0])
    assert measure.call_count == num_passes  # top-p has one more, for the total


def test_a_row_with_no_token_says_why():
    logits = torch.tensor([[-math.inf] * 3, [1, math.nan, 2], [1, math.inf, 2], [-math.inf, 5, 5]])
    for temperature in (0, 1):
        found = references.draw_on_device(
            logits, [Sampling(temperature=temperature, top_p=0.9, seed=1)] * 4, [0] * 4
        )
        assert found[:3] == [MASKED_ROW, BROKEN_ROW, BROKEN_ROW]
        assert found[3] in (1, 1 + temperature)


def test_every_kernel_compiles_for_ampere_and_hopper():
    command = [sys.executable, "-m", "tests.support.cuda.compiling"]
    lines = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}).splitlines()
    kernels = [json.loads(line) for line in lines]
    names = {"_attend", "_merge", "_write", "_multiply", "_rms_norm", "_rotate", "_edit", "_draw"}
    for capability in (80, 90):
        assert {each["kernel"] for each in kernels if each["capability"] == capability} == names
    assert all(each["binary_bytes"] and each["shared_bytes"] <= 99 * 1024 for each in kernels)  # as on an L4
