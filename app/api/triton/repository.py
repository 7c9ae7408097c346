"""The models that the server has, what it says about them, and the way in for a call to one.

Descriptions are plain dicts with the field names of Triton's protobuf messages, so that they serve
both transports.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.guard import require_admin
from stopline.app.api.http.keys import CALLER
from stopline.app.api.http.middleware import Arrival
from stopline.app.api.http.openapi import server_version
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.triton.models.base import InferContext, Response, Responses, TritonModel
from stopline.app.api.triton.models.batch import InputBatch, NamedValues
from stopline.app.api.triton.models.components import POSTPROCESSING, PREPROCESSING
from stopline.app.api.triton.models.generation import ENGINE_MODEL, TEXT_MODEL
from stopline.app.api.triton.models.specs import TensorSpec
from stopline.app.api.triton.statistics import Statistics
from stopline.app.ingress.service import Service
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.files.pin import FilesChangedError, check_files

Json = dict[str, Any]

VERSION = "1"
MAX_ID_LENGTH = 1024  # every response repeats the id
PLATFORM = "stopline"
EXTENSIONS = (
    "binary_tensor_data",
    "generate",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
)
_BUILT_IN = {
    "ensemble": TEXT_MODEL,
    "tensorrt_llm_bls": TEXT_MODEL,
    "tensorrt_llm": ENGINE_MODEL,
    "preprocessing": PREPROCESSING,
    "postprocessing": POSTPROCESSING,
}
# Triton's example clients ask for these by name even when they have not turned them on.
_ABSENT_OUTPUTS = {"context_logits", "generation_logits"}
_STATISTICS: WeakKeyDictionary[Service, defaultdict[tuple[str, str], Statistics]] = WeakKeyDictionary()


class Invocation(NamedTuple):
    """An inference request, as any transport has read it."""

    model_name: str
    model_version: str
    inputs: NamedValues
    output_names: Sequence[str] = ()  # none means all


class StopRequestError(RequestError):
    """The request only asks to stop an earlier one, which a gRPC stream can do."""


class Repository:
    """Triton's own model names lead to the server's first model."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def has(self, name: str, version: str = "") -> bool:
        return (name in _BUILT_IN or self._models.has(name)) and version in ("", VERSION)

    def find(self, name: str, version: str = "") -> TritonModel:
        if self.has(name, version):
            return _BUILT_IN.get(name, TEXT_MODEL)
        if self.has(name):
            raise HttpError(404, f"model {name!r} has no version {version[:40]!r}, only {VERSION}")
        raise HttpError(404, f"unknown model {name[:200]!r}; this server has {', '.join(self._names)}")

    def start(self, invocation: Invocation, arrival: Arrival, *, can_stream: bool) -> Responses:
        """Checks a request. Nothing runs until its responses are read.

        Takes time in proportion to the request's size, and may be called from any thread.
        """
        model = self.find(invocation.model_name, invocation.model_version)
        service, statistics = self._service(invocation.model_name), self._statistics(invocation.model_name)
        try:
            wanted = _check_outputs(model, invocation.output_names)
            batch = InputBatch(model.kind, invocation.inputs, service.settings)
            if not batch.rows[0].cancels:
                responses = model.respond(batch, InferContext(service, arrival, can_stream))
                return _observe(responses, wanted, statistics, arrival, len(batch.rows))
        except RequestError:
            statistics.record("fail", arrival.at)
            raise
        message = "stop cancels a request on the same gRPC stream; to end any other, cancel its call"
        raise StopRequestError(message, "stop")

    def metadata(self, name: str, version: str = "") -> Json:
        def describe(spec: TensorSpec) -> Json:
            return {"name": spec.name, "datatype": spec.datatype, "shape": [-1, *spec.dims]}

        model = self.find(name, version)
        return {
            "name": name,
            "versions": [VERSION],
            "platform": PLATFORM,
            "inputs": [describe(spec) for spec in model.inputs],
            "outputs": [describe(spec) for spec in model.outputs],
        }

    def config(self, name: str, version: str = "") -> Json:
        def describe(spec: TensorSpec) -> Json:
            data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
            return {"name": spec.name, "data_type": data_type, "dims": list(spec.dims)}

        model, settings = self.find(name, version), self._service(name).settings
        num_running = settings.max_batch_size
        return {
            "name": name,
            "platform": PLATFORM,
            "backend": PLATFORM,
            "max_batch_size": settings.max_prompts,
            "input": [
                {**describe(spec), "optional": spec.name not in model.required, "is_shape_tensor": False}
                for spec in model.inputs
            ],
            "output": [{**describe(spec), "is_shape_tensor": False} for spec in model.outputs],
            # Ray places the replicas. Clients take `count` times `gpus` for how many requests run at once.
            "instance_group": [{"name": name, "kind": "KIND_MODEL", "count": num_running, "gpus": [0]}],
            "model_transaction_policy": {"decoupled": model.is_decoupled},
        }

    def statistics(self, name: str = "", version: str = "") -> Json:
        """Of every model, if none is named."""
        if name:
            self.find(name, version)
        return {
            "model_stats": [
                {"name": each, "version": VERSION, **self._statistics(each).describe()}
                for each in ([name] if name else [each for each in self._names if not self._failure(each)])
            ]
        }

    async def is_ready(self, name: str, version: str = "") -> bool:
        return self.has(name, version) and not self._failure(name) and await self._service(name).is_ready()

    async def index(self, *, only_ready: bool) -> list[Json]:
        names, entries = self._names, []
        for name, is_ready in zip(names, await asyncio.gather(*map(self.is_ready, names)), strict=True):
            if is_ready:
                entries.append({"name": name, "version": VERSION, "state": "READY"})
            elif not only_ready:
                reason = self._failure(name) or "the server is not ready"
                entries.append({"name": name, "version": VERSION, "state": "UNAVAILABLE", "reason": reason})
        return entries

    async def load(self, name: str, peer: str | None, *, has_overrides: bool) -> None:
        """Serves a listed model's files as they are now. If it already does, any caller may ask."""
        self.find(name)
        if has_overrides:
            raise unsupported("loading a model with another config or other files")
        if (reason := self._failure(name)) is None:
            try:
                return await asyncio.to_thread(check_files, self._service(name).model, weights=True)
            except FilesChangedError as error:
                reason = str(error)
        own_name = name if self._models.has(name) else None
        if self._models.control is None or (own_name and self._models.is_adapter(own_name)):
            raise HttpError(400, reason)
        require_admin("loading a model", peer)
        return await self._models.control.load(self._models.settings_of(own_name).model_names[0])

    async def unload(self, name: str, peer: str | None) -> None:
        """Returns once its requests have ended and its groups have gone."""
        if self._models.control is None:
            raise unsupported("unloading a model")
        require_admin("unloading a model", peer)
        self.find(name)
        if not self._models.has(name) or self._models.is_adapter(name):
            raise HttpError(400, f"{name!r} only leads to a model: unload that by its own name")
        await self._models.control.unload(self._models.settings_of(name).model_names[0])

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys([*_BUILT_IN, *self._models.names]))

    def _service(self, name: str) -> Service:
        return self._models.find(name if self._models.has(name) else None)

    def _failure(self, name: str) -> str | None:
        return self._models.failure(name if self._models.has(name) else None)

    def _statistics(self, name: str) -> Statistics:
        """HTTP and gRPC each make a repository, and count together. A tenant sees only its own calls."""
        tenant = CALLER.get().identify().name
        return _STATISTICS.setdefault(self._service(name), defaultdict(Statistics))[tenant, name]


async def only_response(responses: Responses) -> Response:
    """Of a call that cannot stream."""
    (response,) = [response async for response in responses]
    return response


def unsupported(feature: str) -> HttpError:
    return HttpError(501, f"{feature} is not supported")


def check_tensor_parameters(names: Iterable[str]) -> None:
    """Refuses the extensions that would change where a tensor is or what it holds."""
    for name in names:
        if name.startswith("shared_memory_") or name == "classification":
            raise RequestError(f"the tensor parameter {name[:64]} is not supported", name[:64])


def server_metadata() -> Json:
    return {"name": PLATFORM, "version": server_version(), "extensions": list(EXTENSIONS)}


def _check_outputs(model: TritonModel, names: Sequence[str]) -> list[str]:
    known = [spec.name for spec in model.outputs]
    wanted = list(dict.fromkeys(names))
    for name in wanted:
        if name not in known and name not in _ABSENT_OUTPUTS:
            raise RequestError(f"unknown output {name[:64]!r}; this model has {', '.join(known)}", "outputs")
    return wanted


async def _observe(
    responses: Responses, wanted: list[str], statistics: Statistics, arrival: Arrival, batch_size: int
) -> Responses:
    """Keeps the outputs that were asked for, and counts the call once its outcome is known."""
    is_counted = False
    try:
        async with aclosing(responses):
            async for outputs, is_final in responses:
                if is_final:
                    is_counted = True
                    statistics.record("success", arrival.at, batch_size)
                if wanted:
                    outputs = {name: outputs[name] for name in wanted if name in outputs}
                yield Response(outputs, is_final)
    except BaseException:  # like Triton, count a cancelled call as failed
        if not is_counted:
            statistics.record("fail", arrival.at)
        raise
