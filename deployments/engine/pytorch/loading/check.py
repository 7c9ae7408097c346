"""The start-up check: our paged path must give what the model's plain forward gives."""

import random
from itertools import pairwise

import torch

from stopline.deployments.engine.pytorch.loading.pretrained import blaming
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.scheduling.batch import NO_STATE, Chunk
from stopline.deployments.messages.errors import StartupError

_LENGTHS = (27, 12)  # the first has a chunk of more than a block
# Of the logits' spread. Rounding in 16 bits or to int8 can send a token to another expert, and move it far.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 0.002, 0.2
_SENSITIVITY_MARGIN = 20


def check_against_plain(model: GeneralModel) -> None:
    """Every rank calls this, before the first step. Two prompts share steps, come in chunks and decode."""
    network, max_seq_len = model.network, model.context.spec.max_seq_len
    capacity, kernels, name = model.capacity, network.kernels, network.module.config.model_type
    tolerance = choose_tolerance(model)
    has_room = min([capacity.num_blocks, *capacity.window_blocks.values()]) > 2 and capacity.num_states != 1
    lengths = [
        min(length, max_seq_len, capacity.rotary_limit or length) for length in _LENGTHS[: 1 + has_room]
    ]
    draw = random.Random(0)
    prompts = [draw.choices(range(model.vocab_size), k=length) for length in lengths]

    with blaming(f"The PyTorch engine cannot serve {name}, which failed the start-up check"):
        found = _run_paged(model, prompts)
        expected = _run_plainly(network, prompts)
    if not expected.isfinite().all():
        remedy = ": set dtype=bfloat16" if kernels.dtype == torch.float16 else ""
        raise StartupError(f"The model's own forward gives logits that are not finite{remedy}.")
    error = measure_error(found, expected)
    if tolerance < error < ROUNDED_TOLERANCE:
        # Some models, such as the small Pythias, magnify rounding ten thousand times.
        with network.module.get_input_embeddings().register_forward_hook(_round_differently):
            tolerance = _SENSITIVITY_MARGIN * measure_error(_run_plainly(network, prompts), expected)
    if not error <= tolerance:
        raise StartupError(
            f"The PyTorch engine cannot serve {name}: in the start-up check its paged path and the model's "
            f"plain forward disagree, by {error:.1%} of the logits' spread."
        )


def choose_tolerance(model: GeneralModel) -> float:
    kernels = model.network.kernels
    is_exact = kernels.dtype == torch.float32 and not kernels.rounds_inputs
    return (
        EXACT_TOLERANCE
        if is_exact and model.context.spec.engine.kv_cache_dtype == "auto"
        else ROUNDED_TOLERANCE
    )


def measure_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).square().mean().sqrt() / expected.std(dim=1).mean().clamp_min(1e-9))


def _round_differently(module: torch.nn.Module, token_ids: object, rows: torch.Tensor) -> torch.Tensor:
    noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0)).to(rows)
    return rows * (1 + torch.finfo(torch.float32).eps * noise)


def _run_plainly(network: Network, prompts: list[list[int]]) -> torch.Tensor:
    return torch.cat([network.run_plainly(prompt) for prompt in prompts]).float()


def _run_paged(model: Model, prompts: list[list[int]]) -> torch.Tensor:
    tables = ([0, 1], [2])
    spans = [
        list(pairwise(sorted({0, min(first, size), max(size - 2, 0), size - 1, size})))
        for size, first in zip(map(len, prompts), (5, 1), strict=False)
    ]
    logits: list[list[torch.Tensor]] = [[] for _ in prompts]
    for step in range(max(map(len, spans))):
        chunks = {}
        for index, own in enumerate(spans):
            for start, end in own[step : step + 1]:
                state = (index if start else NO_STATE, index) if model.capacity.num_states else None
                table = tables[index][: -(-end // model.capacity.block_size)]
                chunks[index] = Chunk(prompts[index][start:end], start, table, end - start, state=state)
        rows = model.forward(list(chunks.values())).clone()
        for index, part in zip(
            chunks, rows.split([chunk.num_logits for chunk in chunks.values()]), strict=True
        ):
            logits[index].append(part)
    return torch.cat([part for parts in logits for part in parts])
