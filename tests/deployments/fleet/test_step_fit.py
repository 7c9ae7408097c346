import random

import pytest

from stopline.deployments.engine.simulated.config import PROFILES
from stopline.deployments.fleet.timing.step_fit import StepFit
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages.reports import StepLoad, Timing

H100 = PROFILES["llama-8b-h100"]
CPU = StepModel(base_ms=30, prefill_token_ms=2, attended_pair_ms=3e-4, decode_sequence_ms=2.5)


def draw_load(rng):
    start, has_prompt = rng.randrange(30_000), rng.random() < 0.05
    chunks = [(start, start + rng.randrange(1, 8192))] if has_prompt else []
    longest = rng.choice([500, 40_000])
    return StepLoad.of(chunks, [rng.randrange(longest) for _ in range(rng.randrange(1, 60))])


def feed(fit, model, rng, count, noise=lambda: 1):
    for _ in range(count):
        load = draw_load(rng)
        fit.add(Timing(load, model.predict_s(load) * noise()))


def worst_error(fit, model, rng):
    loads = [draw_load(rng) for _ in range(300)]
    return max(abs(fit.model.predict_s(each) / model.predict_s(each) - 1) for each in loads)


@pytest.mark.parametrize("model", [H100, CPU])
def test_exact_steps_give_back_their_prices(model):
    feed(fit := StepFit(), model, random.Random(0), 1000)
    assert fit.model.prices == pytest.approx(model.prices, rel=0.01, abs=1e-9)


def test_noise_and_pauses_hardly_move_it():
    rng, fit = random.Random(1), StepFit()
    fit.add(Timing(StepLoad.of([(0, 9)], ()), 20.0))  # a kernel's first run
    feed(fit, H100, rng, 3000, lambda: 100 if rng.random() < 0.003 else rng.uniform(0.8, 1.2))
    assert worst_error(fit, H100, rng) < 0.1


def test_it_follows_hardware_that_slows_down():
    rng, fit, slow = random.Random(2), StepFit(), StepModel.from_prices(2 * each for each in H100.prices)
    feed(fit, H100, rng, 2000)
    assert worst_error(fit, H100, rng) < 0.01
    feed(fit, slow, rng, 6000)
    assert worst_error(fit, slow, rng) < 0.2


def test_long_decoding_does_not_erase_the_price_of_a_prompt():
    feed(fit := StepFit(), H100, random.Random(3), 500)
    load = StepLoad.of((), [1000])
    for _ in range(5000):
        fit.add(Timing(load, H100.predict_s(load)))
    assert fit.model.prefill_token_ms == pytest.approx(H100.prefill_token_ms, rel=0.01)


def test_there_is_no_model_before_a_step_and_a_run_of_steps_counts_as_its_mean():
    fit = StepFit()
    fit.add(Timing(StepLoad(), 1.0))
    assert fit.model is None
    fit.add(Timing(StepLoad(0, 0, 10, 1000), 0.5, steps=10))
    assert fit.model.prices == pytest.approx((50, 0, 0, 0, 0))
