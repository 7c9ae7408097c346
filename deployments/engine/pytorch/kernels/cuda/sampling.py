"""`Edits.apply` and `draw` for a batch. Each row has its own program, so its neighbours cannot sway it."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from stopline.deployments.engine.logits.draw import GROUP_SIZE, find_scale, is_random, make_noise
from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.messages import Sampling

# In place of a token.
MASKED_ROW = -1
BROKEN_ROW = -2

_MAX_COLUMNS = 2**13
_LIMIT = tl.constexpr(torch.finfo(torch.float32).max / 2)


def _join(parts: list[np.ndarray], dtype: type) -> np.ndarray:
    """Never empty, because an empty tensor has no address to give a kernel."""
    return np.concatenate([*parts, np.zeros(1, dtype)], dtype=dtype, casting="same_kind")


def _count_columns(vocab_size: int) -> int:
    return min(max(triton.next_power_of_2(vocab_size), GROUP_SIZE), _MAX_COLUMNS)


def pack_edits(edits_by_row: dict[int, Edits]) -> list[np.ndarray]:
    """The arrays that `edit` takes."""
    rows, penalties = [], []
    changes: list[tuple[int, int, int]] = []
    token_ids: list[np.ndarray] = []
    shifts: list[np.ndarray] = []
    masks: list[np.ndarray] = []
    num_ids = num_shifts = 0
    for row, edits in edits_by_row.items():
        first_change = len(changes)
        for change in edits.changes:
            count = len(change.token_ids)
            changes.append((num_ids, count, -1 if change.shifts is None else num_shifts))
            penalties.append(change.penalty)
            token_ids.append(change.token_ids)
            num_ids += count
            if change.shifts is not None:
                shifts.append(change.shifts)
                num_shifts += count
        first_ban = num_ids
        token_ids += edits.banned
        num_ids += sum(map(len, edits.banned))
        rows.append(
            (row, first_change, len(changes), first_ban, num_ids, -1 if edits.allowed is None else len(masks))
        )
        if edits.allowed is not None:
            masks.append(edits.allowed)
    return [
        np.array(rows, np.int32),
        np.array([*changes, (0, 0, 0)], np.int32),
        np.array([*penalties, 1], np.float64),
        _join(token_ids, np.int32),
        _join(shifts, np.float64),
        _join(masks, np.uint8),
    ]


def edit(logits: Tensor, packed: Sequence[Tensor]) -> None:
    """Edits contiguous float32 logits in place."""
    vocab_size = logits.shape[1]
    _edit[(len(packed[0]),)](
        logits, *packed, VOCAB=vocab_size, COLUMNS=min(_count_columns(vocab_size), 2**11), num_warps=16
    )


@triton.jit
def _edit(
    logits, rows, changes, penalties, token_ids, shifts, masks, VOCAB: tl.constexpr, COLUMNS: tl.constexpr
):
    fields = rows + tl.program_id(0) * 6
    row = logits + tl.load(fields).to(tl.int64) * VOCAB
    columns = tl.arange(0, COLUMNS)
    for change in range(tl.load(fields + 1), tl.load(fields + 2)):
        ids, count = token_ids + tl.load(changes + change * 3), tl.load(changes + change * 3 + 1)
        first_shift, penalty = tl.load(changes + change * 3 + 2), tl.load(penalties + change)
        for done in range(0, count, COLUMNS):
            places = done + columns
            targets = row + tl.load(ids + places, places < count, 0)
            values = tl.load(targets, places < count, 0.0).to(tl.float64)
            tl.debug_barrier()  # a small tile is held by several threads, and all must read before one writes
            values = tl.where(values > 0, values / penalty, values * penalty)
            if first_shift >= 0:
                values += tl.load(shifts + first_shift + places, places < count, 0.0)
            values = tl.where(values > _LIMIT, _LIMIT, tl.where(values < -_LIMIT, -_LIMIT, values))
            tl.store(targets, values.to(tl.float32), places < count)
        tl.debug_barrier()  # the next edit of a token may fall to another thread

    bans_end = tl.load(fields + 4)
    for ban in range(tl.load(fields + 3), bans_end, COLUMNS):
        is_ban = ban + columns < bans_end
        tl.store(row + tl.load(token_ids + ban + columns, is_ban, 0), float("-inf"), is_ban)

    mask = tl.load(fields + 5)
    if mask >= 0:
        for first in range(0, VOCAB, COLUMNS):
            tokens = first + columns
            byte = tl.load(masks + mask * ((VOCAB + 7) // 8) + tokens // 8, tokens < VOCAB, 0xFF).to(tl.int32)
            tl.store(row + tokens, float("-inf"), (byte >> tokens % 8) & 1 == 0)


def pack_draws(
    rows: Sequence[int], samplings: Sequence[Sampling], positions: Sequence[int], vocab_size: int
) -> list[np.ndarray]:
    """The arrays that `draw` takes. The noise is the CPU's, so a seed means the same on every device."""
    random = [index for index, sampling in enumerate(samplings) if is_random(sampling)]
    fields = np.full((len(rows), 3), -1, np.int32)
    fields[:, 0] = rows
    fields[random, 1] = range(len(random))
    fields[:, 2] = [sampling.top_k if sampling.top_k < vocab_size else 0 for sampling in samplings]
    settings = np.array([(find_scale(each), each.top_p, each.min_p) for each in samplings], np.float32)
    noise = make_noise(
        [samplings[index] for index in random],
        [positions[index] for index in random],
        triton.cdiv(vocab_size, GROUP_SIZE),
    )
    return [fields, settings, _join([np.maximum(noise, 1e-30).ravel()], np.float32)]


def draw(logits: Tensor, packed: Sequence[Tensor], token_ids: Tensor) -> None:
    """Fills the first of `token_ids`, from contiguous float32 logits."""
    vocab_size = logits.shape[1]
    _draw[(len(packed[0]),)](
        logits, *packed, token_ids, VOCAB=vocab_size, COLUMNS=_count_columns(vocab_size), GROUP=GROUP_SIZE,
        MASKED=MASKED_ROW, BROKEN=BROKEN_ROW, num_warps=16,
    )  # fmt: skip


@triton.jit
def _draw(
    logits, fields, settings, noise, token_ids,
    VOCAB: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    MASKED: tl.constexpr, BROKEN: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    row = logits + tl.load(fields + index * 3).to(tl.int64) * VOCAB
    best, places = tl.full([COLUMNS], float("-inf"), tl.float32), tl.full([COLUMNS], 0, tl.int32)
    for first in range(0, VOCAB, COLUMNS):
        tokens = first + tl.arange(0, COLUMNS)
        values = tl.load(row + tokens, tokens < VOCAB, float("-inf"))
        values = tl.where(values != values, float("inf"), values)
        best, places = tl.maximum(best, values), tl.where(values > best, tokens, places)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, places, VOCAB))
    token = tl.where(peak == float("inf"), BROKEN, tl.where(peak == float("-inf"), MASKED, token))

    noise_row, top_k = tl.load(fields + index * 3 + 1), tl.load(fields + index * 3 + 2)
    if (token >= 0) & (noise_row >= 0):
        scale, top_p = tl.load(settings + index * 3), tl.load(settings + index * 3 + 1)
        floor = tl.full([], -_LIMIT, tl.float32)
        if top_k > 0:
            floor = _find_floor(row, best, floor, peak, None, top_k.to(tl.float32), VOCAB, COLUMNS)
        if top_p < 1:
            mass, _, _ = _measure(row, floor, peak, scale, VOCAB, COLUMNS)
            floor = _find_floor(row, best, floor, peak, scale, top_p * mass, VOCAB, COLUMNS)
        times = noise + noise_row * ((VOCAB + GROUP - 1) // GROUP + GROUP)
        token = _race(
            row, times, floor, peak, scale, tl.load(settings + index * 3 + 2), VOCAB, COLUMNS, GROUP
        )
    tl.store(token_ids + index, token)


@triton.jit
def _measure(row, floor, peak, scale, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    """The weight of the logits from `floor` up (with no `scale`, their count), and the two next to it."""
    total = tl.full([COLUMNS], 0.0, tl.float32)
    above, below = tl.full([COLUMNS], float("inf"), tl.float32), tl.full([COLUMNS], float("-inf"), tl.float32)
    for first in range(0, VOCAB, COLUMNS):
        tokens = first + tl.arange(0, COLUMNS)
        values = tl.load(row + tokens, tokens < VOCAB, float("-inf"))
        is_kept = values >= floor
        total += tl.where(is_kept, 1.0 if scale is None else tl.exp2((values - peak) * scale), 0.0)
        above = tl.where(is_kept, tl.minimum(above, values), above)
        below = tl.where(is_kept, below, tl.maximum(below, values))
    return tl.sum(total), tl.min(above), tl.max(below)


@triton.jit
def _halve(low, high):
    middle = low * 0.5 + high * 0.5
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def _find_floor(row, best, low, peak, scale, needed, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    """The highest logit at which `_measure` reaches `needed`, or else `low`.

    Bisection takes no memory, unlike a sort. It runs first on `best`, the largest logit of each column, which
    is in registers. That gives a lower bound, and the answer too unless two kept tokens share a column.
    """
    weights = 1.0 if scale is None else tl.exp2((best - peak) * scale)
    high = peak
    while low < high:
        is_kept = best >= _halve(low, high)
        if tl.sum(tl.where(is_kept, weights, 0.0)) >= needed:
            low = tl.min(tl.where(is_kept, best, peak))
        else:
            high = tl.max(tl.where(is_kept, low, best))

    middle, high = tl.min(tl.where(best > low, best, peak)), peak
    while low < high:
        total, above, below = _measure(row, middle, peak, scale, VOCAB, COLUMNS)
        low, high = tl.where(total >= needed, above, low), tl.where(total >= needed, high, below)
        middle = _halve(low, high)
    return low


@triton.jit
def _weigh(row, tokens, floor, peak, scale, min_p, VOCAB: tl.constexpr):
    values = tl.load(row + tokens, tokens < VOCAB, float("-inf"))
    weights = tl.exp2((values - peak) * scale)
    return tl.where((values >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _race(
    row, times, floor, peak, scale, min_p, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
):
    """Picks a group, then a token in it, each by the largest `weight / time`."""
    num_groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    members = tl.arange(0, GROUP)
    best, places = tl.full([COLUMNS // GROUP], -1.0, tl.float32), tl.full([COLUMNS // GROUP], 0, tl.int32)
    for first in range(0, num_groups, COLUMNS // GROUP):
        groups = first + tl.arange(0, COLUMNS // GROUP)
        weights = _weigh(row, groups[:, None] * GROUP + members[None, :], floor, peak, scale, min_p, VOCAB)
        speeds = tl.sum(weights, 1) / tl.load(times + groups, groups < num_groups, 1.0)
        best, places = tl.maximum(best, speeds), tl.where(speeds > best, groups, places)
    first_token = tl.min(tl.where(best == tl.max(best), places, num_groups)) * GROUP
    own = _weigh(row, first_token + members, floor, peak, scale, min_p, VOCAB) / tl.load(
        times + num_groups + members
    )
    return first_token + tl.min(tl.where(own == tl.max(own), members, GROUP))
