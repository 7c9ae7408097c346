"""`python -m benchmarks.kernels` does the same for many more shapes."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

from stopline.deployments.engine.pytorch.cuda.kernels import pages
from stopline.deployments.engine.pytorch.cuda.kernels.sampling import BROKEN_ROW, MASKED_ROW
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
