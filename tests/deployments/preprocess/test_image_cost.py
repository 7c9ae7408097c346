"""What pictures cost the preprocessor, counted in files decoded."""

import asyncio
import random
import threading

import pytest

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError
from stopline.deployments.model.images.decoding import measure
from stopline.deployments.model.images.expansion import expand_blank, find_arithmetic
from stopline.deployments.model.images.processor import ImageTextProcessor
from stopline.deployments.preprocess.images import inspector
from stopline.deployments.preprocess.stage import PreprocessStage
from tests.support.image_chats import as_prompt, make_preparer, prepare
from tests.support.image_models import FAMILIES, noise
from tests.support.waiting import eventually


@pytest.mark.parametrize("family", FAMILIES)
def test_arithmetic_gives_the_processors_own_text(image_model, family):
    processor = ImageTextProcessor(ModelConfig(model=str(image_model(family))))
    expand, chance = find_arithmetic(processor), random.Random(0)
    for size in [(1, 1), (3, 3), *((chance.randint(1, 150), chance.randint(1, 150)) for _ in range(60))]:
        assert expand(size) == expand_blank(processor, size), size


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "idefics3",
            {"size": {"longest_edge": 40}},
        ),  # no whole number of tiles, which transformers miscounts
        (
            "gemma3",
            {
                "do_pan_and_scan": True,
                "pan_and_scan_min_crop_size": 256,
                "pan_and_scan_max_num_crops": 2,
                "pan_and_scan_min_ratio_to_activate": 1.2,
            },
        ),
    ],
)
def test_a_processor_that_arithmetic_gets_wrong_is_run(image_model, family, options):
    processor = ImageTextProcessor(ModelConfig(model=str(image_model(family)), image_processor_args=options))
    preparer = make_preparer(image_model(family), image_processor_args=options)
    for size in [(600, 230), (600, 300), (90, 90)]:
        request = prepare(preparer, [[noise(0, *size)]])
        expected = expand_blank(processor, size).count(processor.slot)
        assert request.prompt_ids.count(processor.slot_id) == expected


@pytest.fixture
def decoded(monkeypatch):
    """The files that were decoded. The first waits for `gate`, if a test clears that."""

    class Files(list):
        gate = threading.Event()

    def run(read, data, limit):
        if read is measure:
            files.append(data)
            assert len(files) > 1 or files.gate.wait(30)
        return read(data, limit)

    files = Files()
    files.gate.set()
    monkeypatch.setattr(inspector, "run_in_worker", run)
    return files


def test_pictures_that_cannot_fit_are_never_decoded_and_others_only_once(image_model, decoded):
    preparer = make_preparer(image_model("qwen3_vl"))
    pictures = [noise(seed, 64, 60 + seed % 7) for seed in range(100)]
    with pytest.raises(RequestError, match="maximum context length") as refused:
        prepare(preparer, [pictures])
    assert (refused.value.failure.code, decoded) == (CONTEXT_OVERFLOW, [])
    prepare(preparer, [pictures[:2]])
    prepare(preparer, [pictures[:3]])
    assert len(decoded) == 3


async def test_pictures_hold_up_no_others_and_end_with_their_caller(image_model, decoded, monkeypatch):
    preparer, ends = make_preparer(image_model("qwen3_vl")), []
    tokenize = preparer.tokenize

    def watched(prompt):
        try:
            return tokenize(prompt)
        finally:
            ends.append(prompt)

    monkeypatch.setattr(preparer, "tokenize", watched)
    stage = PreprocessStage(preparer)
    decoded.gate.clear()
    many = asyncio.create_task(stage.tokenize(as_prompt([[noise(seed) for seed in range(6)]])))
    await eventually(lambda: decoded)
    assert isinstance(await stage.tokenize(as_prompt([[noise(9)]])), list)
    many.cancel()
    await asyncio.wait([many])
    decoded.gate.set()
    await eventually(lambda: len(ends) == 2)
    assert len(decoded) == 2


def test_large_pictures_take_no_worker_that_small_ones_use(image_model, decoded, monkeypatch):
    monkeypatch.setattr(inspector, "LARGE_PIXELS", 64 * 64)
    prepare(make_preparer(image_model("qwen3_vl")), [[noise(0, 64, 64), noise(0, 80, 80)]])
    assert list(map(measure, decoded)) == [(64, 64)]
