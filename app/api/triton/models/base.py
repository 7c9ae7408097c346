"""What a Triton model is, whichever transport calls it."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stopline.app.api.http.middleware import Arrival
from stopline.app.api.triton.models.batch import InputBatch
from stopline.app.api.triton.models.specs import ModelInputs, TensorSpec, input_specs
from stopline.app.api.triton.tensors import Tensor
from stopline.app.ingress.service import Service


class Response(NamedTuple):
    outputs: dict[str, Tensor]
    is_final: bool = True


Responses = AsyncGenerator[Response, None]


class InferContext(NamedTuple):
    service: Service
    arrival: Arrival
    can_stream: bool  # if not, the model gives exactly one response


@dataclass(frozen=True, kw_only=True)
class TritonModel:
    kind: type[ModelInputs]
    unlisted: tuple[str, ...] = ()  # the beginnings of the names that it takes, but metadata leaves out
    required: tuple[str, ...]
    outputs: tuple[TensorSpec, ...]
    is_decoupled: bool = False  # may give several responses
    respond: Callable[[InputBatch[Any], InferContext], Responses]

    @property
    def inputs(self) -> list[TensorSpec]:
        return [spec for name, spec in input_specs(self.kind).items() if not name.startswith(self.unlisted)]
