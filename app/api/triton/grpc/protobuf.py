"""Reads and writes Triton's gRPC inference messages."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from tritonclient.grpc import service_pb2 as pb

from stopline.app.api.http.body import run_sized
from stopline.app.api.http.errors import HttpError
from stopline.app.api.schema.validation import MAX_FIELDS
from stopline.app.api.triton import tensors
from stopline.app.api.triton.models.base import Response
from stopline.app.api.triton.repository import MAX_ID_LENGTH, VERSION, Invocation, check_tensor_parameters
from stopline.app.api.triton.tensors import Tensor
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError

MessageType = TypeVar("MessageType", bound=Message)

# The field of `InferTensorContents` that holds each datatype. FP16 can only come as raw bytes.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
# The last response always has data and is flagged, so an empty one after it is never needed.
_STREAM_PARAMETERS = {"triton_enable_empty_final_response"}


def parse_message(kind: type[MessageType], data: bytes, limits: Limits) -> MessageType:
    if len(data) > limits.max_body_size:
        limit = int(limits.max_body_size)
        raise HttpError(413, f"the message is larger than the limit of {limit} bytes (max_body_size)")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def read_invocation(request: pb.ModelInferRequest, limits: Limits) -> Invocation:
    if len(request.id) > MAX_ID_LENGTH:
        raise RequestError(f"id must be at most {MAX_ID_LENGTH} characters", "id")
    if max(len(request.inputs), len(request.outputs), len(request.parameters)) > MAX_FIELDS:
        raise RequestError(f"the request has more than {MAX_FIELDS} inputs, outputs or parameters")
    for named in (*request.inputs, *request.outputs):
        check_tensor_parameters(named.parameters)
    raw = request.raw_input_contents
    if raw and (
        len(raw) != len(request.inputs) or any(given.contents.ByteSize() for given in request.inputs)
    ):
        raise RequestError(
            "raw_input_contents must have one entry for each input, and none may have contents"
        )

    values: list[tuple[str, Any]] = []
    for index, given in enumerate(request.inputs):
        name = given.name[:256]
        if raw:
            tensor = tensors.from_binary(
                name, given.datatype, given.shape, raw[index], limits.max_tensor_elements
            )
        else:
            tensor = _read_contents(name, given, limits.max_tensor_elements)
        values.append((name, tensor))
    for name, parameter in request.parameters.items():
        if name not in _STREAM_PARAMETERS and (choice := parameter.WhichOneof("parameter_choice")):
            values.append((name, getattr(parameter, choice)))
    return Invocation(
        request.model_name, request.model_version, values, [output.name for output in request.outputs]
    )


def _read_contents(name: str, given: pb.ModelInferRequest.InferInputTensor, max_elements: int) -> Tensor:
    contents = getattr(given.contents, _CONTENTS[given.datatype]) if given.datatype in _CONTENTS else []
    tensor = tensors.from_values(name, given.datatype, given.shape, contents, max_elements)
    if given.datatype == "BYTES":
        return tensor._replace(values=[tensors.decode_text(name, data) for data in contents])
    return tensor._replace(values=[value for value in contents])  # noqa: C416 (list() would hold the loop)


async def write_response(
    request: pb.ModelInferRequest, response: Response, warnings: Sequence[str] = ()
) -> pb.ModelInferResponse:
    message = pb.ModelInferResponse(
        model_name=request.model_name[:MAX_ID_LENGTH], model_version=VERSION, id=request.id[:MAX_ID_LENGTH]
    )
    message.parameters["triton_final_response"].bool_param = response.is_final
    if warnings:
        message.parameters["warning"].string_param = "; ".join(warnings)
    for name, tensor in response.outputs.items():
        message.outputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        message.raw_output_contents.append(
            await run_sized(len(tensor.values), partial(tensors.to_binary, tensor))
        )
    return message
