import math

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from stopline.deployments.engine.logits.draw import NO_TOKEN, draw_list
from stopline.deployments.engine.logits.truncation import (
    keep_head_by_scanning,
    keep_head_by_sorting,
    truncate,
)
from stopline.deployments.engine.pytorch.kernels.cpu.draw import NativeDraw
from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.messages import Sampling

VOCAB_SIZE = 700  # several groups, the last one short


@pytest.fixture(params=["torch", "native"])
def draw(request):
    chosen = draw_list if request.param == "torch" else NativeDraw(load_library())
    return lambda *arguments: torch.tensor(chosen(*arguments))


def random_logits(*shape, spread=3.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * spread


def intended_probabilities(logits, sampling):
    warpers = LogitsProcessorList(
        [
            TemperatureLogitsWarper(float(sampling.temperature)),
            TopKLogitsWarper(sampling.top_k or len(logits)),
            TopPLogitsWarper(sampling.top_p),
            MinPLogitsWarper(sampling.min_p),
        ]
    )
    return warpers(None, logits[None].double())[0].softmax(-1)


SAMPLINGS = [
    {},
    {"temperature": 0.5},
    {"temperature": 3},
    {"top_k": 5},
    {"top_k": 400},
    {"top_p": 0.6},
    {"top_p": 0.99, "temperature": 1.5},
    {"min_p": 0.05},
    {"temperature": 2, "top_k": 30, "top_p": 0.9, "min_p": 0.15},
]


@pytest.mark.parametrize("fields", SAMPLINGS, ids=str)
def test_frequencies_follow_the_intended_distribution(draw, fields):
    num_draws, logits, sampling = 5000, random_logits(VOCAB_SIZE), Sampling(seed=7, **fields)
    drawn = draw(logits.expand(num_draws, -1), [sampling] * num_draws, range(num_draws))
    counts = drawn.bincount(minlength=VOCAB_SIZE)
    expected = intended_probabilities(logits, sampling) * num_draws
    assert counts[expected == 0].sum() == 0

    common = expected >= 5
    counts, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
    chi_square = ((counts - expected) ** 2 / expected.clamp(min=1)).sum()
    assert chi_square < len(counts) + 4 * math.sqrt(2 * len(counts))


@pytest.mark.parametrize("fields", SAMPLINGS, ids=str)
@pytest.mark.parametrize("spread", [0.1, 3, 8])
def test_truncation_keeps_the_tokens_that_transformers_keeps(fields, spread):
    logits, sampling = random_logits(8, VOCAB_SIZE, spread=spread), Sampling(**fields)
    weights = ((logits - logits.amax(1, keepdim=True)) / sampling.temperature).exp()
    expected = torch.stack([intended_probabilities(row, sampling) > 0 for row in logits]) & (weights > 0)
    truncate(weights, logits, [sampling] * 8)
    assert torch.equal(weights > 0, expected)


def test_the_gpu_and_cpu_methods_keep_the_same_tokens():
    logits = random_logits(8, VOCAB_SIZE).round(decimals=1)  # with ties
    logits[:, ::3] = -math.inf
    limits = {
        0: (5, 1.0),
        2: (VOCAB_SIZE, 0.9),
        3: (40, 0.5),
        4: (600, 1.0),
        5: (VOCAB_SIZE, 1e-30),
        7: (9, 0.0),
    }
    scanned, by_sorting = ((logits - logits.amax(1, keepdim=True)).exp() for _ in range(2))
    keep_head_by_scanning(scanned, logits, limits)
    keep_head_by_sorting(by_sorting, logits, limits)
    assert torch.equal(scanned, by_sorting)


@pytest.mark.parametrize("spread", [0.01, 1, 3, 30])
def test_the_native_draw_gives_torchs_tokens(spread):
    samplings = [Sampling(seed=seed, **fields) for seed in range(40) for fields in SAMPLINGS]
    logits = random_logits(len(samplings), 3001, spread=spread) - 2 * spread
    logits[::2], logits[::4, ::3] = logits[::2].round(decimals=1), -math.inf  # with ties, and masks
    arguments = logits, samplings, range(len(samplings))
    assert NativeDraw(load_library())(*arguments) == draw_list(*arguments)


def test_a_seeded_draw_ignores_its_neighbours_and_rounding(draw):
    logits = random_logits(60, VOCAB_SIZE, spread=1)
    samplings = [Sampling(seed=row % 7, temperature=row % 3, top_k=row % 2 * 50) for row in range(60)]
    together = draw(logits + 1e-5 * logits.flip(1), samplings, range(60))
    alone = [draw(logits[row, None], [samplings[row]], [row]).item() for row in range(60)]
    assert together.tolist() == alone


def test_seeds_differ_and_no_seed_is_fresh(draw):
    seeds = [None, None, 0, 1, -1, -(2**63), 2**63 - 1, 2**32]
    runs = {tuple(draw(torch.zeros(9, 700), [Sampling(seed=seed)] * 9, range(9)).tolist()) for seed in seeds}
    assert len(runs) == len(seeds)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 5e-324, "top_k": 10**30},
        {"temperature": 1e308, "top_k": 1},
        {"top_p": 1e-300},
        {"top_p": 0.0},
        {"min_p": 1.0},
    ],
    ids=str,
)
def test_extreme_values_that_mean_greedy(draw, fields):
    logits = random_logits(20, VOCAB_SIZE)
    logits[:, 0], logits[0, 1] = -math.inf, 1e38
    untouched = logits.clone()
    assert torch.equal(draw(logits, [Sampling(**fields)] * 20, range(20)), logits.argmax(1))
    assert torch.equal(logits, untouched)


def test_a_huge_temperature_still_obeys_masks_and_top_k(draw):
    logits = torch.tensor([-math.inf, 3, 2, 1]).expand(200, -1)
    for top_k, allowed in [(0, {1, 2, 3}), (2, {1, 2})]:
        drawn = draw(logits, [Sampling(temperature=1e308, top_k=top_k, seed=0)] * 200, range(200))
        assert set(drawn.tolist()) == allowed


@pytest.mark.parametrize("fields", [{"temperature": 0}, *SAMPLINGS], ids=str)
def test_a_broken_row_gives_no_token_and_spares_the_others(draw, fields):
    logits = random_logits(4, VOCAB_SIZE)
    logits[0], logits[1, 300], logits[2, 5], logits[3, 9] = -math.inf, math.nan, math.inf, 1e4
    assert draw(logits, [Sampling(**fields)] * 4, range(4)).tolist() == [NO_TOKEN] * 3 + [9]
