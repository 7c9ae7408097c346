"""Builds Triton requests with tritonclient, and serves a `Service` to it without Ray."""

import contextlib
import json

import grpc
import httpx
import numpy as np
import tritonclient.grpc.aio
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from stopline.app.api.http.keys import Keys
from stopline.app.api.routes import make_http_app
from stopline.app.api.triton.grpc.servicer import TritonRpcs, add_servicer
from tests.support.api import as_fleet

OAKS = " Oaks have a branch or two here."
_DTYPES = {"i": np.int32, "f": np.float32, "U": object}


def as_array(value):
    """A scalar becomes [1, 1], and plain numbers get Triton's usual types."""
    if isinstance(value, np.ndarray):
        return value
    array = np.array(value, ndmin=0 if isinstance(value, list) else 2)
    return array.astype(_DTYPES.get(array.dtype.kind, array.dtype))


def make_inputs(protocol, **values):
    """`protocol` is `tritonclient.http` or `tritonclient.grpc`."""
    arrays = {name: as_array(value) for name, value in values.items()}
    return [
        protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def texts(result, name="text_output"):
    array = result.as_numpy(name)
    return [] if array is None else [item.decode() if isinstance(item, bytes) else item for item in array]


def is_final(result):
    return result.get_response(as_json=True)["parameters"]["triton_final_response"]["bool_param"]


def events(reply):
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    return [json.loads(part.removeprefix("data: ")) for part in reply.text.split("\n\n") if part]


class HttpClient(httpx.AsyncClient):
    def __init__(self, service, api_key=None):
        transport = httpx.ASGITransport(
            make_http_app(as_fleet(service), Keys(api_key)), raise_app_exceptions=False
        )
        super().__init__(transport=transport, base_url="http://test")

    async def generate(self, model="ensemble", route="generate", **body):
        return await self.post(f"/v2/models/{model}/{route}", content=json.dumps(body))

    async def infer(self, model="ensemble", **values):
        """Binary both ways, as tritonclient sends and reads it."""
        client = tritonclient.http.InferenceServerClient
        body, size = client.generate_request_body(make_inputs(tritonclient.http, **values))
        header = "Inference-Header-Content-Length"
        reply = await self.post(f"/v2/models/{model}/infer", content=body, headers={header: str(size)})
        if not reply.is_success:
            raise ValueError(reply.status_code, reply.json()["error"])
        return client.parse_response_body(reply.content, header_length=int(reply.headers[header]))


def make_servicer(service, api_key=None, keys_file=None):
    servicer = TritonRpcs()
    servicer.models, servicer.keys = as_fleet(service), Keys(api_key, keys_file)
    return servicer


@contextlib.asynccontextmanager
async def grpc_client(service, api_key=None, keys_file=None):
    """tritonclient's, connected to a plain gRPC server on this event loop."""
    server = grpc.aio.server()
    add_servicer(make_servicer(service, api_key, keys_file), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with tritonclient.grpc.aio.InferenceServerClient(f"127.0.0.1:{port}") as client:
            yield client
    finally:
        await server.stop(None)
