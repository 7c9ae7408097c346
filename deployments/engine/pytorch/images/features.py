"""A vision tower's output as one row for each slot, and some of those rows as such an output again.

Besides the rows that replace embeddings, a model may have more for its first layers (deepstack). They lie
side by side in one row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stopline.deployments.messages.errors import StartupError

_UNUSED = ("last_hidden_state", "hidden_states", "attentions")


class _Leaf(NamedTuple):
    ndim: int
    width: int


class Form(NamedTuple):
    """How the model wants its features nested."""

    kind: type
    fields: dict[str, Any]  # lists, to any depth, of `_Leaf`; the embeddings come first

    def rebuild(self, rows: Tensor) -> Any:
        columns = iter(rows.split([leaf.width for leaf in _leaves(list(self.fields.values()))], dim=1))

        def fill(form: Any) -> Any:
            if isinstance(form, _Leaf):
                return next(columns).contiguous()[(None,) * (form.ndim - 2)]
            return [fill(each) for each in form]

        return self.kind(**{name: fill(form) for name, form in self.fields.items()})


def flatten(output: Any, num_slots: int) -> tuple[Form, Tensor]:
    columns: list[Tensor] = []

    def take(value: Any, name: str) -> Any:
        pieces = [value] if isinstance(value, Tensor) else list(value)
        is_flat = all(isinstance(each, Tensor) for each in pieces)
        if is_flat and sum(each.shape[:-1].numel() for each in pieces) == num_slots:
            columns.append(torch.cat([each.reshape(-1, each.shape[-1]) for each in pieces]))
            leaf = _Leaf(pieces[0].ndim, pieces[0].shape[-1])
            return leaf if isinstance(value, Tensor) else [leaf]
        if isinstance(value, Tensor):
            raise StartupError(f"its encoder's {name} does not have one row for each image token")
        return [take(each, name) for each in pieces]

    names = dict.fromkeys(("pooler_output", *(name for name in output if name not in _UNUSED)))
    fields = {name: take(output[name], name) for name in names}
    return Form(type(output), fields), torch.cat(columns, dim=1)


def _leaves(form: Any) -> Iterator[_Leaf]:
    if isinstance(form, _Leaf):
        yield form
    else:
        for each in form:
            yield from _leaves(each)
