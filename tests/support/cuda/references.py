"""Each kernel against a plain reference, on shapes that follow from a seed."""

import math
import random

import numpy as np
import torch

from stopline.deployments.engine.logits.draw import draw
from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.engine.pytorch.cache.cuda import DeviceCache
from stopline.deployments.engine.pytorch.cache.layout import Shape
from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer, Scoring
from stopline.deployments.engine.pytorch.kernels.cuda import experts, layers, sampling
from stopline.deployments.engine.pytorch.runtime.transfer import TransferBuffer
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk
from stopline.deployments.messages import Sampling
from tests.support.cuda import DEVICE

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def _begin(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def _assert_close(found, expected, dtype):
    torch.testing.assert_close(
        found.cpu().double(), expected.double(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype]
    )


def round_to_fp8(vectors):
    scales = vectors.float().abs().amax(-1, keepdim=True) / 1.75
    return ((vectors / scales).half().float() * 256).to(torch.float8_e4m3fn).float() / 256 * scales


def attend_plainly(layer, query, keys, values):
    """The queries are the last of the sequence."""
    scoring = layer.scoring
    keys, values = (each.double().repeat_interleave(layer.group_size, 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    at, seen = torch.arange(len(keys))[-len(query) :, None], torch.arange(len(keys))
    window = scoring.window or len(keys)
    is_near = at // window == seen // window if scoring.is_chunked else at - seen < window
    scores = scores.masked_fill((seen > at) | ~is_near, -math.inf)
    sinks = torch.full([layer.num_heads], -math.inf) if layer.sinks is None else layer.sinks.cpu()
    scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(query), 1)), -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], values)


def make_layer(
    heads=(2, 1), sizes=(16, 16), window=None, softcap=None, chunked=False, sinks=False, latent=False
):
    sinks = torch.linspace(-1, 3, heads[0], device=DEVICE) if sinks else None
    return AttentionLayer(*heads, *sizes, Scoring(sizes[0] ** -0.5, window, softcap, chunked), sinks, latent)


def random_layer(seed):
    rng = random.Random(seed)
    window, latent = rng.choice([None, None, 5, 16, 40, 150]), rng.random() < 0.2
    return make_layer(
        heads=(rng.choice([2, 20]), 1) if latent else rng.choice([(1, 1), (2, 2), (6, 2), (7, 1), (8, 2)]),
        sizes=rng.choice(
            [(40, 32), (30, 24), (576, 512)]
            if latent
            else [(8, 8), (64, 64), (80, 80), (192, 128), (256, 256)]
        ),
        window=window,
        softcap=rng.choice([None, 1.5]),
        chunked=bool(window) and rng.random() < 0.3,
        sinks=rng.random() < 0.4,
        latent=latent,
    )


def check_attention(layer, seed, dtype, fp8=False, longest=150):
    """A prefill, a mixed step and a decode step, over scattered blocks. The last two are padded."""
    rng = _begin(seed)
    steps = [
        [longest + rng.randrange(16), rng.randrange(1, 18), 0],
        [rng.randrange(2, 18), 1, rng.randrange(18, 40)],
        [1, 1, 1],
    ]
    totals = [sum(lengths) for lengths in zip(*steps, strict=True)]
    free = rng.sample(range(1, count := sum(totals) // BLOCK_SIZE + 5), count - 1)
    tables = [[free.pop() for _ in range(-(-total // BLOCK_SIZE))] for total in totals]
    cache = DeviceCache([layer], Capacity(count), torch.uint8 if fp8 else dtype, DEVICE)
    for part in cache.pages[0][:3]:  # whatever is read without having been written spoils the result
        if part is not None:
            part.fill_(math.nan if part.is_floating_point() else 0x7F)
    queries = [torch.randn(total, layer.num_heads, layer.key_size).to(dtype) for total in totals]
    keys = [torch.randn(total, layer.num_kv_heads, layer.key_size).to(dtype) for total in totals]
    values = [
        key[..., : layer.value_size]
        if layer.is_latent
        else key.new_empty(*key.shape[:2], layer.value_size).normal_()
        for key in keys
    ]
    kept_keys, kept_values = (
        [round_to_fp8(each) if fp8 else each for each in part] for part in (keys, values)
    )
    if layer.is_latent:
        kept_values = [key[..., : layer.value_size] for key in kept_keys]

    starts = [0] * len(totals)
    for lengths, shape in zip(steps, [None, Shape.for_any(64, 4, 4), Shape.for_decoding(4)], strict=True):
        spans = [
            (index, starts[index], starts[index] + length) for index, length in enumerate(lengths) if length
        ]
        chunks = []
        for index, start, end in spans:
            left = max(0, start - layer.window + 1) // BLOCK_SIZE if layer.window else 0
            chunks.append(Chunk([0] * (end - start), start, [0] * left + tables[index][left:], 1))
            starts[index] = end
        is_eager = shape is None
        cache.min_programs = (
            0 if is_eager else 2**30
        )  # so that a long span is read whole once, and once split
        shape = shape or Shape.of(chunks, cache.windows)
        assert shape.holds(Shape.of(chunks, cache.windows))
        inputs = []
        for part in (queries, keys, values):
            joined = torch.cat([part[index][start:end] for index, start, end in spans])
            padded = torch.nn.functional.pad(
                joined.transpose(0, 1), (0, 0, 0, shape.tokens - len(joined)), value=1
            )
            inputs.append(padded.to(DEVICE).transpose(0, 1))
        attend = cache.begin_step(
            shape, *TransferBuffer(DEVICE).upload(*cache.lay_out(chunks, shape, is_eager))
        )
        output = attend(0, *inputs)
        expected = [
            attend_plainly(layer, queries[index][start:end], kept_keys[index][:end], kept_values[index][:end])
            for index, start, end in spans
        ]
        expected.append(torch.zeros(shape.tokens - sum(lengths), *output.shape[1:]))
        # A GPU's division is not exact, so a number midway between two 8-bit ones may round either way.
        _assert_close(output, torch.cat(expected), torch.bfloat16 if fp8 and output.is_cuda else dtype)


def check_experts(seed, dtype):
    rng = _begin(seed)
    num_experts, top_k, num_tokens = rng.choice([3, 5]), rng.choice([1, 2]), [1, 90, 13][seed % 3]
    num_inputs, num_outputs = rng.choice([24, 150]), rng.choice([20, 70])
    weights = (torch.randn(num_experts, num_outputs, num_inputs) * num_inputs**-0.5).to(dtype)
    weights = weights.mT.contiguous().mT if seed % 2 else weights
    biases = torch.randn(num_experts, num_outputs).to(dtype) if rng.random() < 0.6 else None
    choices = torch.tensor(
        rng.choices([0, 0, 0, *range(2, num_experts + 1)], k=num_tokens * top_k)
    )  # 1 is idle
    inputs = torch.randn(num_tokens * rng.choice([1, top_k]), num_inputs).to(dtype)
    found = experts.multiply(
        inputs.to(DEVICE),
        weights.to(DEVICE),
        None if biases is None else biases.to(DEVICE),
        experts.route(choices.view(num_tokens, top_k).to(DEVICE), num_experts),
    )
    expected = torch.zeros(len(choices), num_outputs, dtype=torch.float64)
    for pair, expert in enumerate(choices.tolist()):
        if expert < num_experts:
            row = inputs[pair * len(inputs) // len(choices)]
            expected[pair] = weights[expert].double() @ row.double() + (
                0 if biases is None else biases[expert]
            )
    _assert_close(found, expected, dtype)


def check_layers(seed, dtype):
    rng = _begin(seed)
    size, offset = rng.choice([12, 64, 200]), float(seed % 2)
    hidden, weight = torch.randn(3, 2, size).to(dtype).transpose(0, 1), torch.randn(size).to(dtype)
    expected = torch.nn.functional.rms_norm(hidden.double(), [size], weight.double() + offset, 0.1)
    _assert_close(layers.rms_norm(hidden.to(DEVICE), weight.to(DEVICE), 0.1, offset), expected, dtype)

    half = rng.choice([size // 2, size // 4])
    query, key = torch.randn(1, 3, 5, size).to(dtype).transpose(1, 2), torch.randn(1, 2, 3, size).to(dtype)
    cos, sin = torch.randn(2, 1, 3, 2 * half).to(dtype)
    results = layers.rotate(*(each.to(DEVICE) for each in (query, key, cos, sin)))
    for found, given in zip(results, (query, key), strict=True):
        low, high, rest = given.double().split([half, half, size - 2 * half], -1)
        turned = torch.cat((low, high), -1) * cos + torch.cat((-high, low), -1) * sin
        _assert_close(found, torch.cat((turned, rest), -1), dtype)


def check_edits(seed, vocab_size):
    rng = _begin(seed)
    logits, edits_by_row = torch.randn(5, vocab_size) * 3, {}

    def some_ids():
        return rng.sample(range(vocab_size), rng.choice([1, 7, vocab_size * 9 // 10]))

    for row in rng.sample(range(5), 4):
        edits = edits_by_row[row] = Edits(vocab_size)
        for kind in rng.sample(range(6), rng.randrange(7)):
            token_ids = some_ids()
            if kind < 2:
                edits.shift(token_ids, np.array([rng.choice([-1e300, 0.5, -2, 1e300]) for _ in token_ids]))
            elif kind == 2:
                edits.penalize(token_ids, rng.choice([1.3, 1e-200, 1e200]))
            else:
                (edits.allow_only if kind == 3 else edits.ban)(token_ids)
    found = logits.to(DEVICE, copy=True)
    sampling.edit(found, *TransferBuffer(DEVICE).upload(sampling.pack_edits(edits_by_row)))
    for row, edits in edits_by_row.items():
        edits.apply(logits[row])
    torch.testing.assert_close(found.cpu(), logits)


def draw_on_device(logits, samplings, positions):
    token_ids = torch.zeros(len(logits), dtype=torch.int32, device=DEVICE)
    packed = sampling.pack_draws(range(len(logits)), samplings, positions, logits.shape[1])
    sampling.draw(logits.to(DEVICE), *TransferBuffer(DEVICE).upload(packed), token_ids)
    return token_ids.tolist()


def check_draws(seed, vocab_size, num_rows):
    """The same seeds give the tokens that the host's sampler gives. Rounded logits have many ties."""
    rng = _begin(seed)
    logits = (torch.randn(num_rows, vocab_size) * 2).round(decimals=rng.choice([1, 5]))
    logits[torch.rand(logits.shape) < torch.rand(num_rows, 1) * 0.9] = -math.inf
    logits[:, -1] = 1.0
    samplings = [
        Sampling(
            temperature=rng.choice([0, 1e-40, 0.7, 1, 3, 3, 1e40]),
            top_k=rng.choice([0, 0, 3, vocab_size - 1, 2**40]),
            top_p=rng.choice([1, 1, 1e-9, 0.3701, 0.9013]),
            min_p=rng.choice([0, 0, 0.2, 1]),
            seed=rng.getrandbits(64),
        )
        for _ in range(num_rows)
    ]
    positions = [rng.randrange(100) for _ in samplings]
    assert draw_on_device(logits, samplings, positions) == draw(logits, samplings, positions).tolist()
