"""Triton's gRPC service, behind Ray Serve's gRPC proxy.

The proxy hands each request to the ingress as the bytes that came. tritonclient's messages cannot be
pickled, and this way the proxy, which all clients share, parses nothing before the key is checked.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, Protocol
from urllib.parse import unquote

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from tritonclient.grpc import service_pb2 as pb

from stopline.app.api.http.body import run_sized
from stopline.app.api.http.errors import HttpError, to_http_error
from stopline.app.api.http.keys import Keys, authenticate
from stopline.app.api.http.middleware import arrive
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.triton.grpc import protobuf
from stopline.app.api.triton.grpc.stream import InferStream
from stopline.app.api.triton.models.base import Responses
from stopline.app.api.triton.repository import Json, Repository, only_response, server_metadata, unsupported
from stopline.deployments.messages.notices import collecting

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
OPEN_RPCS = ("ServerLive", "ServerReady")
MAX_DETAILS_LENGTH = 600  # a status travels percent-encoded in a trailer, which clients limit to 8 KiB
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_PEER: ContextVar[str] = ContextVar("peer")
Handler = Callable[..., Awaitable[Any]]


class Context(Protocol):
    """The part of Serve's `RayServegRPCContext` that is used here."""

    def peer(self) -> str: ...

    def invocation_metadata(self) -> list[tuple[str, str]]: ...

    def trailing_metadata(self) -> list[tuple[str, str]]: ...

    def set_code(self, code: grpc.StatusCode) -> None: ...

    def set_details(self, details: str) -> None: ...


def add_servicer(servicer: Any, server: Any) -> None:
    """For Serve's `grpc_servicer_functions`."""
    handlers = {}
    for method in SERVICE.methods:
        is_stream = method.client_streaming
        handle = grpc.stream_stream_rpc_method_handler if is_stream else grpc.unary_unary_rpc_method_handler
        handlers[method.name] = handle(
            getattr(servicer, method.name), response_serializer=methodcaller("SerializeToString")
        )
    server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(SERVICE.full_name, handlers),))


def _unary(answer: Handler, name: str | None = None) -> Handler:
    """Makes an RPC of a method that takes its request and gives its response, as a message or a dict."""
    method = SERVICE.methods_by_name[name or answer.__name__]
    request_type, response_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)

    async def rpc(self: "TritonRpcs", data: bytes, grpc_context: Context) -> Any:
        try:
            self._admit(grpc_context, needs_key=method.name not in OPEN_RPCS)
            parse = partial(protobuf.parse_message, request_type, data, self.models.settings)
            response = await answer(self, await run_sized(len(data), parse))
            reply = ParseDict(response, response_type()) if isinstance(response, dict) else response
        except Exception as error:
            # Were it raised, Serve would log a traceback for every client's mistake.
            self._fail(method.name, grpc_context, error)
            return response_type()
        self.count_response(method.name, 200)
        return reply

    return rpc


def _unsupported(name: str) -> Handler:
    async def refuse(self: "TritonRpcs", request: Any) -> None:
        raise unsupported(name)

    return _unary(refuse, name)


class TritonRpcs:
    """A mixin for the ingress. Serve calls the method that is named after the RPC."""

    models: ModelRegistry
    keys: Keys

    @_unary
    async def ServerLive(self, request: pb.ServerLiveRequest) -> Json:
        return {"live": True}

    @_unary
    async def ServerReady(self, request: pb.ServerReadyRequest) -> Json:
        return {"ready": await self.models.is_ready()}

    @_unary
    async def ServerMetadata(self, request: pb.ServerMetadataRequest) -> Json:
        return server_metadata()

    @_unary
    async def ModelReady(self, request: pb.ModelReadyRequest) -> Json:
        return {"ready": await self._repository.is_ready(request.name, request.version)}

    @_unary
    async def ModelMetadata(self, request: pb.ModelMetadataRequest) -> Json:
        return self._repository.metadata(request.name, request.version)

    @_unary
    async def ModelConfig(self, request: pb.ModelConfigRequest) -> Json:
        return {"config": self._repository.config(request.name, request.version)}

    @_unary
    async def ModelStatistics(self, request: pb.ModelStatisticsRequest) -> Json:
        return self._repository.statistics(request.name, request.version)

    @_unary
    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest) -> Json:
        return {"models": await self._repository.index(only_ready=request.ready)}

    @_unary
    async def RepositoryModelLoad(self, request: pb.RepositoryModelLoadRequest) -> Json:
        await self._repository.load(request.model_name, _read_peer(), has_overrides=bool(request.parameters))
        return {}

    @_unary
    async def RepositoryModelUnload(self, request: pb.RepositoryModelUnloadRequest) -> Json:
        await self._repository.unload(request.model_name, _read_peer())
        return {}

    @_unary
    async def ModelInfer(self, request: pb.ModelInferRequest) -> pb.ModelInferResponse:
        arrival = arrive()

        def start() -> Responses:
            invocation = protobuf.read_invocation(request, self.models.settings)
            return self._repository.start(invocation, arrival, can_stream=False)

        with collecting(arrival.id) as warnings:
            response = await only_response(await run_sized(request.ByteSize(), start))
            return await protobuf.write_response(request, response, warnings)

    async def ModelStreamInfer(
        self, messages: AsyncIterator[bytes], grpc_context: Context
    ) -> AsyncGenerator[pb.ModelStreamInferResponse, None]:
        try:
            self._admit(grpc_context, needs_key=True)
            errors_end_it = ("triton_grpc_error", "true") in grpc_context.invocation_metadata()
            stream = InferStream(self._repository, self.models.settings, errors_end_it=errors_end_it)
            async with aclosing(stream.run(messages)) as responses:
                async for response in responses:
                    yield response
        except Exception as error:
            # Serve passes a stream's status on only with a message or an exception.
            raise self._fail("ModelStreamInfer", grpc_context, error) from None
        self.count_response("ModelStreamInfer", 200)

    SystemSharedMemoryStatus = _unsupported("SystemSharedMemoryStatus")
    SystemSharedMemoryRegister = _unsupported("SystemSharedMemoryRegister")
    SystemSharedMemoryUnregister = _unsupported("SystemSharedMemoryUnregister")
    CudaSharedMemoryStatus = _unsupported("CudaSharedMemoryStatus")
    CudaSharedMemoryRegister = _unsupported("CudaSharedMemoryRegister")
    CudaSharedMemoryUnregister = _unsupported("CudaSharedMemoryUnregister")
    TraceSetting = _unsupported("TraceSetting")
    LogSettings = _unsupported("LogSettings")

    def count_response(self, route: str, status: int) -> None:
        """For the ingress to override. `status` is the one that HTTP would give."""

    def _fail(self, rpc: str, context: Context, error: Exception) -> RuntimeError:
        """Sets the status. Returns an exception that can cross to the proxy, for who has to raise one."""
        failure = to_http_error(error, dict(context.trailing_metadata()).get("request_id", "unknown"))
        context.set_code(_CODES.get(failure.status, grpc.StatusCode.INTERNAL))
        context.set_details(failure.message[:MAX_DETAILS_LENGTH])
        self.count_response(rpc, failure.status)
        return RuntimeError(ascii(failure.message))

    @cached_property
    def _repository(self) -> Repository:
        return Repository(self.models)

    def _admit(self, context: Context, *, needs_key: bool) -> None:
        if self.models.settings.grpc_local_only and not _is_local(context.peer()):
            raise HttpError(403, "this server takes gRPC calls only from its own machine (grpc_local_only)")
        _PEER.set(context.peer())
        authenticate(self.keys, dict(context.invocation_metadata()), needs_key=needs_key)


def _read_peer() -> str:
    """The IP address of the call in hand."""
    return unquote(_PEER.get()).partition(":")[2].rpartition(":")[0].strip("[]")


def _is_local(peer: str) -> bool:
    """gRPC names a peer like `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    return unquote(peer).startswith(("ipv4:127.", "ipv6:[::1]:", "ipv6:[::ffff:127."))
