"""What a Triton model is, whichever transport calls it."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stopline.app.api.http.middleware import Arrival
from stopline.app.api.triton.models.batch import Batch
from stopline.app.api.triton.models.ports import Inputs, Port
from stopline.app.api.triton.tensors import Tensor
from stopline.app.ingress.service import Service


class Response(NamedTuple):
    outputs: dict[str, Tensor]
    is_final: bool = True


Responses = AsyncGenerator[Response, None]


class Context(NamedTuple):
    service: Service
    arrival: Arrival
    can_stream: bool  # if not, the model gives exactly one response


@dataclass(frozen=True, kw_only=True)
class Model:
    kind: type[Inputs]
    inputs: tuple[Port, ...]  # those that metadata lists; `kind` may take more
    required: tuple[str, ...]
    outputs: tuple[Port, ...]
    is_decoupled: bool = False  # may give several responses
    respond: Callable[[Batch[Any], Context], Responses]
