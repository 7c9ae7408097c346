"""A model's inputs and outputs as its metadata shows them.

Inputs are declared once, as the fields of a `ModelInputs` class. A field's type gives the tensor's
datatype and dims, and a `Wire` annotation says what the type cannot.
"""

from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from pydantic import AliasChoices, Field

from stopline.app.api.schema.validation import Body, NeutralValues

_DATATYPES = {bool: "BOOL", int: "INT32", float: "FP32", str: "BYTES"}


class ModelInputs(Body):
    """One row of a batch. Every field has a default, so that rows can be validated in part."""

    ignored: ClassVar[NeutralValues] = {"sequence_id": (0,), "sequence_start": (0,), "sequence_end": (0,)}

    subjects: ClassVar[tuple[str, ...]]
    """What the model works on. A request gives one of these, and its rows are the batch."""
    has_rows: ClassVar[bool] = True
    """Without rows, every tensor comes whole, as a flat list."""

    @property
    def cancels(self) -> bool:
        """Whether this only asks to stop an earlier request."""
        return False


@dataclass(frozen=True)
class Wire:
    datatype: str
    dims: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    dims: tuple[int, ...] = (1,)  # without the batch axis; -1 is any size


@dataclass(frozen=True, kw_only=True)
class InputSpec(TensorSpec):
    field: str  # the same for all the names of one input
    is_list: bool
    holds_json: bool  # each element is an object, which a tensor gives as its JSON text


def named(*names: str) -> Any:
    """Annotates a field that has gone by several names."""
    return Field(validation_alias=AliasChoices(*names))


@cache
def input_specs(kind: type[ModelInputs]) -> dict[str, InputSpec]:
    """Every name that `kind` takes, its subjects first."""
    specs = {}
    for field in dict.fromkeys((*kind.subjects, *kind.model_fields)):
        info = kind.model_fields[field]
        element = _bare_type(info.annotation)
        if is_list := get_origin(element) is list:
            element = _bare_type(get_args(element)[0])
        implied = Wire(_DATATYPES.get(element, "BYTES"), (-1,) if is_list else (1,))
        wire = next((mark for mark in info.metadata if isinstance(mark, Wire)), implied)
        aliases = info.validation_alias
        for name in map(str, aliases.choices if isinstance(aliases, AliasChoices) else [field]):
            specs[name] = InputSpec(
                name,
                wire.datatype,
                wire.dims,
                field=field,
                is_list=is_list,
                holds_json=element not in _DATATYPES,
            )
    return specs


def _bare_type(annotation: Any) -> Any:
    """The type without constraints; of a union, its first member."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return _bare_type(next(member for member in get_args(annotation) if member is not NoneType))
    return str if origin is Literal else annotation
