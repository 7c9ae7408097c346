"""Image-text models on the engine, against transformers' own greedy answers."""

import asyncio
import copy
import functools
import threading
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.images import profiling
from stopline.deployments.engine.pytorch.images.splicing import Splicer
from stopline.deployments.engine.pytorch.models.fused.stack import FusedStack
from stopline.deployments.engine.pytorch.network import network
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import RequestError, StartupError
from tests.support.image_chats import (
    CHATS,
    ENGINE,
    NUM_TOKENS,
    as_part,
    assert_same,
    make_preparer,
    prepare,
    run_together,
)
from tests.support.image_models import FAMILIES, MAX_SEQ_LEN, Reference, noise
from tests.support.tiny_models import make_spec


class Served:
    def __init__(self, folder):
        self.folder = folder
        self.model = load_model(make_spec(folder, MAX_SEQ_LEN, **ENGINE))
        self.preparer = make_preparer(folder)
        self.requests = [prepare(self.preparer, chat) for chat in CHATS]
        reference = Reference(folder)
        self.expected = [reference.answer(chat, NUM_TOKENS) for chat in CHATS]
        self._encode, self._capacity = self.model.encode_image, self.model.capacity

    def start(self, num_blocks=None, gate=None, **engine):
        """A backend with empty caches. `encoded` lists what it encodes, which waits for the `gate`."""
        self.encoded = []

        def encode(image):
            self.encoded.append(image.digest)
            assert gate is None or gate.wait(30)
            return self._encode(image)

        self.model.encode_image = encode
        self.model.capacity = replace(self._capacity, num_blocks=num_blocks or self._capacity.num_blocks)
        return PyTorchBackend(self.model, make_spec(self.folder, MAX_SEQ_LEN, **ENGINE | engine))


@pytest.fixture(scope="module")
def serve(image_model):
    return functools.cache(lambda family: Served(image_model(family)))


@pytest.fixture(params=FAMILIES)
def served(request, serve):
    return serve(request.param)


def test_a_llama_takes_images_on_the_fused_model(serve):
    assert "fused" in serve("idefics3").model.description


def test_prompts_are_the_processors(served):
    assert [each.prompt_ids for each in served.requests] == [ids for ids, _, _ in served.expected]


async def test_chats_in_one_batch(served):
    assert_same(await run_together(served.start(), served.requests), served.expected)
    assert len(served.encoded) == len(set(served.encoded)) == 5


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
async def test_a_chat_alone_in_small_chunks(serve, family):
    served = serve(family)
    answers = await run_together(served.start(max_batch_tokens=7), served.requests[3:4])
    assert_same(answers, served.expected[3:4])


async def test_preempted_chats_go_on_without_the_encoder(served):
    chats = [[[noise(seed), "?"]] for seed in (5, 6)]
    requests = [prepare(served.preparer, chat, count=20) for chat in chats]
    expected = await run_together(served.start(), requests)
    num_blocks = sum(-(-len(each.prompt_ids) // 16) for each in requests)
    backend = served.start(num_blocks, max_batch_tokens=300)
    await asyncio.gather(*(backend._images.lay_out(each) for each in requests))  # so that they start together
    answers = await run_together(backend, requests)
    assert backend.scheduler.stats().preemptions > 0 and len(served.encoded) == 2
    assert_same(answers, [(None, each["ids"], each["logprobs"]) for each in expected])


async def test_the_next_turn_reuses_the_picture_and_another_picture_only_the_text_before(served):
    backend, (_, first, other, _, next_turn) = served.start(), served.requests
    answers = [(await run_together(backend, [each]))[0] for each in (first, other, next_turn)]
    assert_same(answers, [served.expected[number] for number in (1, 2, 4)])
    (image,) = first.images
    assert answers[1]["cached"] == image.offset // 16 * 16 > 0
    assert answers[2]["cached"] > image.offset + image.length
    assert served.encoded.count(image.digest) == 1


async def test_an_image_token_in_another_sequence_is_not_a_slot(served):
    image = served.requests[1].images[0]
    slot_id = served.requests[1].prompt_ids[image.offset]
    stray = replace(served.requests[0], prompt_ids=[5, slot_id, slot_id, 6], max_tokens=3)
    (alone,) = await run_together(served.start(), [stray])
    backend = served.start(max_batch_tokens=300)
    await backend._images.lay_out(served.requests[1])
    backend.submit(1, served.requests[1])
    await asyncio.gather(*backend._building.values())
    answers = await run_together(backend, [stray, None])
    assert_same(answers, [(None, alone["ids"], alone["logprobs"]), served.expected[1]])


async def test_text_goes_on_while_a_picture_is_encoded_and_steps_show_progress(serve):
    served, gate = serve("qwen3_vl"), threading.Event()
    backend = served.start(gate=gate)
    backend.submit(7, served.requests[1])
    backend.submit(8, served.requests[1])
    assert_same(await run_together(backend, served.requests[:1]), served.expected[:1])
    for _ in range(2):
        assert (await asyncio.wait_for(backend.step(), 10)).stats.waiting == 2
    backend.abort(7)
    backend.abort(8)
    gate.set()
    assert_same(await run_together(backend, served.requests[1:2]), served.expected[1:2])
    assert len(served.encoded) == 1


@pytest.mark.parametrize(("memory", "salt", "count"), [(2**20, "", 1), (0, "", 2), (2**20, "other", 2)])
async def test_the_cache_of_pictures_is_bounded_and_salted(serve, memory, salt, count):
    served = serve("qwen3_vl")
    backend = served.start(image_cache_memory=memory)
    for each in ("", salt):
        await run_together(backend, [prepare(served.preparer, CHATS[1], cache_salt=each)])
    assert len(served.encoded) == count


def test_routing_tells_pictures_apart(serve):
    _, first, other, _, next_turn = serve("qwen3_vl").requests
    offset = first.images[0].offset
    assert first.prompt_ids == other.prompt_ids and first.routing_ids != other.routing_ids
    assert first.routing_ids[:offset] == other.routing_ids[:offset]
    assert first.routing_ids[: offset + 1] == next_turn.routing_ids[: offset + 1]


def test_options_of_the_image_processor(serve):
    served, chat = serve("qwen3_vl"), [[noise(0, 64, 64)]]
    small = make_preparer(served.folder, image_processor_args={"max_pixels": 1024})
    assert [prepare(each, chat).images[0].length for each in (served.preparer, small)] == [36, 16]
    mistyped = make_preparer(served.folder, image_processor_args={"max_pixel": 1024})
    with pytest.raises(RequestError, match="has no option 'max_pixel'"):
        prepare(mistyped, [[replace(as_part(noise(0)), is_new=True)]])


def test_a_gpu_sets_memory_aside_for_the_largest_picture_or_refuses_larger_ones(serve, monkeypatch):
    served, lengths = serve("qwen3_vl"), []
    encoder = copy.copy(served._encode)
    encoder.encode = lambda inputs: lengths.append(inputs["input_ids"].shape[1])
    monkeypatch.setattr(profiling, "_MOST_PIXELS", 2**16)
    monkeypatch.setattr(profiling, "_FEWEST_PIXELS", 2**8)
    driver = {"memory_reserved": lambda: 5, "max_memory_reserved": lambda: 5 + 100 * lengths[-1]}
    large = prepare(served.preparer, [[noise(0, 300, 300)]]).images[0]
    with mock.patch.multiple(torch.cuda, reset_peak_memory_stats=mock.Mock(), **driver):
        assert profiling.reserve_memory(encoder, MAX_SEQ_LEN, 10**9) == 125 * lengths[0] >= 125 * large.length
        assert profiling.reserve_memory(encoder, large.length - 1, 10**9) < 125 * large.length
        assert encoder.max_length > MAX_SEQ_LEN
        assert profiling.reserve_memory(encoder, MAX_SEQ_LEN, 100 * large.length) == 125 * encoder.max_length
        with pytest.raises(StartupError, match="even a small one"):
            profiling.reserve_memory(encoder, MAX_SEQ_LEN, 1)
    with pytest.raises(RequestError, match=f"has {large.length} tokens, and the GPU has room to encode"):
        encoder(large)


async def refusal(spec, requests):
    backend = PyTorchBackend(load_model(spec), spec)
    (answer,) = await run_together(backend, requests[:1])
    backend.submit(1, requests[1])
    while not (outputs := (await backend.step()).outputs):
        await asyncio.sleep(0)
    return answer, outputs[0].failure


async def test_a_model_that_we_do_not_match_serves_text_and_refuses_images(serve, monkeypatch):
    served, arguments = serve("qwen2_5_vl"), Splicer.arguments
    monkeypatch.setattr(
        Splicer,
        "arguments",
        lambda *given: {k: v for k, v in arguments(*given).items() if k != "position_ids"},
    )
    answer, failure = await refusal(make_spec(served.folder, MAX_SEQ_LEN, **ENGINE), served.requests)
    assert_same([answer], served.expected[:1])
    assert (
        failure.kind == "invalid"
        and "cannot show images" in failure.message
        and "disagree" in failure.message
    )


async def test_a_fused_model_that_fails_only_with_an_image_gives_way_to_the_layers(
    serve, monkeypatch, caplog
):
    served = serve("idefics3")
    monkeypatch.setattr(FusedStack, "_splice_images", lambda self, chunks, batch, addends: addends)
    spec = make_spec(served.folder, MAX_SEQ_LEN, **ENGINE)
    backend = PyTorchBackend(load_model(spec), spec)
    assert "fused" not in backend.description and "not used: with a trial image" in caplog.text
    assert_same(await run_together(backend, served.requests[:2]), served.expected[:2])


async def test_masks_are_read_from_sdpa_too_which_a_gpu_takes_in_16_bits(serve, monkeypatch):
    served, set_attention = serve("gemma3"), network.set_attention
    monkeypatch.setattr(
        network, "set_attention", lambda model, name: set_attention(model, name.replace("eager", "sdpa"))
    )
    spec = make_spec(served.folder, MAX_SEQ_LEN, **ENGINE)
    answers = await run_together(PyTorchBackend(load_model(spec), spec), served.requests[1:2])
    assert_same(answers, served.expected[1:2])


def start_on_triton(folder):
    from tests.support.cuda import DEVICE, models

    engine = {"gpu_path": "triton", "dtype": "float32", "max_batch_size": 1, "max_batch_tokens": 48}
    spec = make_spec(folder, MAX_SEQ_LEN, device=DEVICE.type, **engine)
    with models.skipping_checks():
        return PyTorchBackend(models.load(spec), spec)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lanes that a kernel masks
async def test_on_the_triton_path_a_picture_shifts_the_positions_of_later_steps(serve):
    served = serve("qwen3_vl")
    backend = start_on_triton(served.folder)
    assert "Triton kernels" in backend.description
    assert_same(await run_together(backend, served.requests[1:2]), served.expected[1:2])


def test_pictures_whose_tokens_see_each_other_rule_the_triton_path_out(image_model):
    with pytest.raises(StartupError, match="gpu_path=triton cannot be honoured, since an image's tokens"):
        start_on_triton(image_model("gemma3"))


async def test_language_model_only(serve):
    served = serve("gemma3")
    model = ModelConfig(model=str(served.folder), language_model_only=True)
    spec = make_spec(served.folder, MAX_SEQ_LEN, **ENGINE).model_copy(update={"model": model})
    answer, failure = await refusal(spec, served.requests)
    assert_same([answer], served.expected[:1])
    assert "text only" in failure.message
