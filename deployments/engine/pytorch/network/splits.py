"""Decides how each linear layer is split over the ranks, from transformers' plan where that serves.

A module whose layers are planned `colwise` and then `rowwise` needs one sum, and splits its heads and its
cache too. Any other layer can be split by its outputs, at the cost of gathering them.
"""

import re
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from stopline.deployments.engine.pytorch.runtime.shard import Shard

_COLUMNS, _ROWS = "colwise", "rowwise"
# For modules with no plan, or one that gathers: layers that can only be these, if the module has no others.
_USUAL_LAYERS = (
    ({"q_proj", "k_proj", "v_proj"}, "o_proj"),
    ({"gate_proj", "up_proj"}, "down_proj"),
    ({"gate_up_proj"}, "down_proj"),
)


class LinearSplit(NamedTuple):
    """A rank's part of a linear layer."""

    kind: Literal["outputs", "inputs", "gathered"]  # with split inputs, the outputs are summed
    shard: Shard


class SplitPlan(NamedTuple):
    linears: dict[str, LinearSplit]  # by path; a layer that is left out is whole
    vectors: dict[str, Shard]  # parameters with an entry for each head
    group_sizes: dict[str, int]  # of attention modules whose key-value heads are each on several ranks
    units: dict[str, Shard]  # of each module that is split as a whole: key-value heads, or else inner width


def is_linear(module: nn.Module) -> bool:
    """A subclass may do anything with its weight."""
    return type(module) in (nn.Linear, Conv1D)


def read_matrix(module: Any) -> Any:
    """`[outputs, inputs]`."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def plan_splits(model: Any, rank: int, num_ranks: int) -> SplitPlan:
    plan = SplitPlan({}, {}, {}, {})
    if num_ranks == 1:
        return plan
    styles = model.tp_plan or {}
    for path, parent in model.named_modules():
        linears = {name: child for name, child in parent.named_children() if is_linear(child)}
        prefix = f"{path}." if path else ""
        pattern = re.sub(r"\.\d+(?=\.)", ".*", prefix)
        names = [*linears, *dict(parent.named_parameters(recurse=False))]
        own = {name: styles.get(pattern + name, "").removeprefix("unit_") for name in names}
        if not _is_paired(own):
            own = _find_usual_styles(parent, linears) or own
        if _is_paired(own) and _pair(plan, prefix, parent, own, rank, num_ranks):
            continue
        for name, linear in linears.items():
            if (num_outputs := len(read_matrix(linear))) >= num_ranks and not _is_small(name):
                plan.linears[prefix + name] = LinearSplit(
                    "gathered", Shard.share(num_outputs, 1, rank, num_ranks)
                )
    return plan


def _is_small(name: str) -> bool:
    """Routers and Mamba's time step are not worth a gather, and models often read their weights directly."""
    return name in ("gate", "router", "dt_proj") or name.endswith("_gate")


def _is_paired(styles: dict[str, str]) -> bool:
    return {_COLUMNS, _ROWS} <= set(styles.values())


def _find_usual_styles(parent: nn.Module, linears: dict[str, nn.Module]) -> dict[str, str]:
    others = {name for name, _ in parent.named_parameters() if name.partition(".")[0] not in linears}
    # A module that knows its number of heads reshapes by it, and a norm may span them all.
    if (
        others <= {"sinks"}
        and not hasattr(parent, "num_heads")
        and not any("norm" in name for name, _ in parent.named_children())
    ):
        for first, last in _USUAL_LAYERS:
            if set(linears) == {*first, last}:
                return dict.fromkeys(first | others, _COLUMNS) | {last: _ROWS}
    return {}


def _pair(
    plan: SplitPlan, prefix: str, parent: Any, styles: dict[str, str], rank: int, num_ranks: int
) -> bool:
    """Splits the module by its key-value heads, or else by its inner width. False if they do not divide."""
    members = {name: getattr(parent, name) for name, style in styles.items() if style in (_COLUMNS, _ROWS)}
    sizes = {
        name: read_matrix(member).shape[styles[name] == _ROWS] if is_linear(member) else len(member)
        for name, member in members.items()
    }
    num_units = next(size for name, size in sizes.items() if styles[name] == _ROWS)
    head_size = next(
        filter(None, (getattr(parent, n, 0) for n in ("v_head_dim", "head_dim", "head_size"))), 1
    )
    group_size = getattr(parent, "num_key_value_groups", 1)
    if head_size == 1 and "Attention" in type(parent).__name__:
        return False
    num_units //= head_size * group_size
    num_copies = max(1, num_ranks // num_units)  # of each key-value head
    if num_ranks > num_units and (num_ranks % num_units or group_size % num_copies):
        return False
    if any(size % num_units for size in sizes.values()):
        return False
    for name, size in sizes.items():
        if num_copies == 1:
            shard = Shard.share(num_units, size // num_units, rank, num_ranks)
        elif name in ("k_proj", "v_proj"):
            shard = Shard.share(num_units, size // num_units, rank // num_copies, num_units)
        else:
            shard = Shard.share(size, 1, rank, num_ranks)
        if name == "gate_up_proj":
            shard = Shard.join([Shard.share(num_units, 1, rank, num_ranks)] * 2)
        if is_linear(members[name]):
            plan.linears[prefix + name] = LinearSplit("inputs" if styles[name] == _ROWS else "outputs", shard)
        else:
            plan.vectors[prefix + name] = shard
    plan.units[prefix.removesuffix(".")] = Shard.share(
        num_units, 1, rank // num_copies, num_ranks // num_copies
    )
    if num_copies > 1:
        plan.group_sizes[prefix.removesuffix(".")] = group_size // num_copies
    return True
