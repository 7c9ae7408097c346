"""The body of `/infer`: JSON that describes tensors, then the bytes of those that are binary."""

import gzip
import re
import zlib
from typing import Any

from pydantic import Field
from starlette.responses import Response

from stopline.app.api.http.body import parse_json
from stopline.app.api.http.responses import encode_json
from stopline.app.api.schema.validation import MAX_FIELDS, Count, Items, Strict, parse
from stopline.app.api.triton import tensors
from stopline.app.api.triton.models.batch import NamedValues
from stopline.app.api.triton.repository import MAX_ID_LENGTH, VERSION, check_tensor_parameters
from stopline.app.api.triton.tensors import Tensor
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError

HEADER_LENGTH = "Inference-Header-Content-Length"
_COMPRESSORS: dict[str, Any] = {"gzip": gzip.compress, "deflate": zlib.compress}


class _TensorParameters(Strict, extra="allow"):
    binary_data_size: Count | None = None
    binary_data: bool | None = None


class _NamedTensor(Strict):
    name: str = Field(max_length=256)
    parameters: _TensorParameters = Field(default_factory=_TensorParameters)


class _Input(_NamedTensor):
    shape: Items[Count]
    datatype: str
    data: Any = None


class _Parameters(Strict, extra="allow"):
    binary_data_output: bool = False


class InferRequest(Strict, extra="allow"):
    id: str | None = Field(None, max_length=MAX_ID_LENGTH)
    inputs: Items[_Input] = Field(max_length=MAX_FIELDS)
    outputs: Items[_NamedTensor] = Field(default_factory=list, max_length=MAX_FIELDS)
    parameters: _Parameters = Field(default_factory=_Parameters)


def read_request(body: bytes, header_length: str | None, limits: Limits) -> tuple[InferRequest, NamedValues]:
    """The request, and its tensors followed by its parameters, which may stand for tensors too."""
    if header_length is None:
        offset = len(body)
    elif not re.fullmatch(r"[0-9]{1,18}", header_length) or (offset := int(header_length)) > len(body):
        raise RequestError(f"{HEADER_LENGTH} must be a number of bytes, at most the body's {len(body)}")
    request = parse(InferRequest, parse_json(body[:offset], limits))
    for named in (*request.inputs, *request.outputs):
        check_tensor_parameters(named.parameters.model_extra or ())

    values: list[tuple[str, Any]] = []
    for given in request.inputs:
        name, size = given.name, given.parameters.binary_data_size
        declared = (name, given.datatype, given.shape)
        if (size is None) == (given.data is None):
            raise RequestError(f"input {name!r} needs either data or a binary_data_size", name)
        if size is None and _is_wrapped_list(given):
            values.append((name, given.data[0]))
            continue
        if size is None:
            tensor = tensors.from_values(*declared, tensors.flatten(given.data), limits.max_tensor_elements)
        elif size > len(body) - offset:
            raise RequestError(
                f"input {name!r} declares {size} bytes, but {len(body) - offset} are left", name
            )
        else:
            data = memoryview(body)[offset : offset + size]
            tensor = tensors.from_binary(*declared, data, limits.max_tensor_elements)
            offset += size
        values.append((name, tensor))
    if offset < len(body):
        raise RequestError(f"the body ends with {len(body) - offset} bytes that belong to no input")
    for loose in (request.parameters.model_extra, request.model_extra):
        values += (loose or {}).items()
    return request, values


def _is_wrapped_list(given: _Input) -> bool:
    """LiteLLM sends a list of any length as the one element of a BYTES tensor."""
    is_single = (given.datatype, given.shape) == ("BYTES", [1])
    return is_single and isinstance(given.data, list) and list(map(type, given.data)) == [list]


def write_response(
    request: InferRequest, model_name: str, outputs: dict[str, Tensor], accept_encoding: str
) -> Response:
    choices = {output.name: output.parameters.binary_data for output in request.outputs}
    described, blobs = [], []
    for name, tensor in outputs.items():
        entry: dict[str, Any] = {"name": name, "datatype": tensor.datatype, "shape": tensor.shape}
        is_binary = choices.get(name)
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            blobs.append(tensors.to_binary(tensor))
            entry["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            entry["data"] = tensors.spell_out(tensor)
        described.append(entry)

    client_id = {} if request.id is None else {"id": request.id}
    head = encode_json(
        {"model_name": model_name, "model_version": VERSION, **client_id, "outputs": described}
    )
    body = b"".join((head, *blobs))
    headers = {HEADER_LENGTH: str(len(head))} if blobs else {}
    if encoding := _choose_encoding(accept_encoding):
        body = _COMPRESSORS[encoding](body, 1)
        headers["Content-Encoding"] = encoding
    return Response(body, 200, headers, "application/octet-stream" if blobs else "application/json")


def _choose_encoding(accept_encoding: str) -> str | None:
    for offer in accept_encoding.lower().replace(" ", "").split(","):
        name, _, weight = offer.partition(";")
        if name in _COMPRESSORS and not re.fullmatch(r"q=0\.?0*", weight):
            return name
    return None
