"""Splits a request's inputs, given as tensors or as plain JSON values, into validated rows."""

import math
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import msgspec

from stopline.app.api.http.body import parse_embedded
from stopline.app.api.schema.validation import MAX_FIELDS, parse, refuse_near_miss, warn_unknown
from stopline.app.api.triton.models.specs import InputSpec, ModelInputs, input_specs
from stopline.app.api.triton.tensors import Tensor, flatten, holds
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError

Row = TypeVar("Row", bound=ModelInputs)
NamedValues = Iterable[tuple[str, Any]]  # each value is a `Tensor` or plain JSON


class InputBatch(Generic[Row]):
    """An input has a value for each row, or one that all rows share. The batch axis may be left out."""

    def __init__(self, kind: type[Row], given: NamedValues, limits: Limits) -> None:
        specs = input_specs(kind)
        values = [(name, value) for name, value in given if value is not None]
        if len(values) > MAX_FIELDS:
            raise RequestError(f"the request has more than {MAX_FIELDS} inputs")
        known = [(specs[name], value) for name, value in values if name in specs]
        size = _batch_size(kind, known, limits)
        columns = _read_columns(known, size if kind.has_rows else None, limits)
        others = {
            name: value.plain if isinstance(value, Tensor) else value
            for name, value in values
            if name not in specs
        }

        first = parse(kind, others | {name: column[0] for name, column in columns.items()})
        for name in first.unknown_fields:
            refuse_near_miss(name, others[name], specs)
        warn_unknown(first.unknown_fields)
        if not first.cancels and sum(getattr(first, name) is not None for name in kind.subjects) != 1:
            raise RequestError(f"the request needs one input {' or '.join(kind.subjects)}", kind.subjects[0])

        varying = {name: column for name, column in columns.items() if len(column) > 1}
        self.varying_fields = {specs[name].field for name in varying}
        self.sent_names = {specs[name].field: name for name in columns}
        self.rows = [first]
        for index in range(1, size):
            own = parse(kind, {name: column[index] for name, column in varying.items()})
            update = {field: getattr(own, field) for field in self.varying_fields}
            self.rows.append(first.model_copy(update=update))
        self._shared = [column[0] for column in columns.values() if len(column) == 1]

    def check_repeated_size(self, limits: Limits) -> None:
        """For work done row by row, which copies each shared input once a row."""
        if len(self.rows) > 1:
            size_bytes = len(self.rows) * len(msgspec.msgpack.encode(self._shared))
            if size_bytes > limits.max_body_size:
                raise RequestError(
                    f"repeated for each row, the shared inputs take {size_bytes} bytes; "
                    f"max_body_size is {int(limits.max_body_size)}"
                )


def _batch_size(kind: type[ModelInputs], known: list[tuple[InputSpec, Any]], limits: Limits) -> int:
    for spec, value in known:
        if kind.has_rows and spec.field in kind.subjects:
            if (size := _count_rows(spec, value)) > limits.max_prompts:
                name = spec.name
                raise RequestError(f"{name} has {size} rows; max_prompts is {limits.max_prompts}", name)
            if size:
                return size
    return 1


def _read_columns(
    known: list[tuple[InputSpec, Any]], size: int | None, limits: Limits
) -> dict[str, list[Any]]:
    """Each input's rows, or just one if they are all alike, under the name that was sent."""
    names: dict[str, str] = {}
    columns: dict[str, list[Any]] = {}
    for spec, value in known:
        name = spec.name
        _check_json_shape(spec, value, limits)
        if not (rows := _split(spec, value, size)):
            continue
        if rows.count(rows[0]) == len(rows):
            rows = rows[:1]
        if spec.holds_json:
            rows = [_parse_objects(name, row, limits) for row in rows]
        earlier = names.setdefault(spec.field, name)
        if columns.setdefault(earlier, rows) != rows:
            twice = name if earlier == name else f"{earlier} (also as {name})"
            raise RequestError(f"{twice} is given twice, with different values", name)
    return columns


def _split(spec: InputSpec, value: Any, size: int | None) -> list[Any]:
    """With no `size` there are no rows, and a list comes whole."""
    elements = _elements(value)
    count = 1 if size is None and spec.is_list else _count_rows(spec, value)
    if count not in (0, 1, size):
        # A nested list of words is one list, unless it has a row for each prompt.
        if spec.is_list and all(isinstance(element, str | None) for element in elements):
            return [elements]
        name = spec.name
        raise RequestError(f"{name} has {count} rows, but the batch has {size or 1}", name)
    if not spec.is_list or count == 0:
        return elements
    if count == 1:
        return [elements]
    if isinstance(value, Tensor):
        width = len(elements) // count
        return [elements[row * width : (row + 1) * width] for row in range(count)]
    return [flatten(row) for row in value]


def _count_rows(spec: InputSpec, value: Any) -> int:
    if not spec.is_list:
        return len(_elements(value))
    shape = _shape(value)
    holds_text = holds(_elements(value), str)  # one list a row, even where ids would take two
    return shape[0] if len(shape) > (1 if holds_text else len(spec.dims)) else 1


def _elements(value: Any) -> list[Any]:
    return value.values if isinstance(value, Tensor) else flatten(value)


def _shape(value: Any) -> tuple[int, ...]:
    """Of JSON, the length of the first list at each depth. A row of one element need not be a list."""
    if isinstance(value, Tensor):
        return value.shape
    if not isinstance(value, list):
        return ()
    return (len(value), *_shape(next((item for item in value if isinstance(item, list)), None)))


def _check_json_shape(spec: InputSpec, value: Any, limits: Limits) -> None:
    """A tensor has been checked by its transport. In a table of numbers, the shape is part of the meaning."""
    if isinstance(value, list):
        name, elements, shape = spec.name, flatten(value), _shape(value)
        if len(elements) > limits.max_tensor_elements:
            raise RequestError(
                f"{name} has {len(elements)} elements; max_tensor_elements is {limits.max_tensor_elements}",
                name,
            )
        is_table = len(spec.dims) > 1 and elements and not isinstance(elements[0], str | None)
        if is_table and len(elements) != math.prod(shape):
            raise RequestError(f"the rows of {name} must be equally long; pad them", name)


def _parse_objects(name: str, value: Any, limits: Limits) -> Any:
    if isinstance(value, list):
        return [_parse_objects(name, element, limits) for element in value if element != ""]
    return (parse_embedded(value, name, limits) if value else None) if isinstance(value, str) else value
