"""tritonclient against the running graph, and the calls that other frameworks make through it."""

import json
import queue

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.support.triton import OAKS, is_final, make_inputs, texts
from tests.support.waiting import wait_for


@pytest.fixture
def client(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        yield client


class Stream:
    def __init__(self, client, **options):
        self._client = client
        self._arrived = queue.Queue()
        client.start_stream(lambda result, error: self._arrived.put(error or result), **options)

    def send(self, request_id, outputs=None, **values):
        inputs = make_inputs(tritonclient.grpc, **values)
        self._client.async_stream_infer("ensemble", inputs, outputs=outputs, request_id=request_id)

    def next(self):
        return self._arrived.get(timeout=30)

    def until_final(self, request_id):
        results = []
        while not results or not is_final(results[-1]):
            if (result := self.next()).get_response().id == request_id:
                results.append(result)
        return results


def outcomes(client):
    counts = client.get_inference_statistics("ensemble").model_stats[0].inference_stats
    return counts.success.count, counts.fail.count


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_unary_calls(server, protocol):
    is_http = protocol is tritonclient.http
    address = server.url.removeprefix("http://") if is_http else server.grpc_address
    as_json = {} if is_http else {"as_json": True}
    compression = (
        ["request_compression_algorithm", "response_compression_algorithm"]
        if is_http
        else ["compression_algorithm"]
    )
    with protocol.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ensemble", "1")
        assert not client.is_model_ready("nope")
        assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
        assert client.get_model_metadata("ensemble", **as_json)["inputs"][0]["name"] == "text_input"
        assert "TYPE_STRING" in str(client.get_model_config("tensorrt_llm_bls"))
        assert "postprocessing" in str(client.get_model_repository_index())

        inputs = make_inputs(protocol, text_input=[["1"], ["4"]], max_tokens=20, stop_words=[["branch"]])
        result = client.infer("ensemble", inputs, **dict.fromkeys(compression, "gzip"))
        assert texts(result) == [" Oaks have a ", "你好。"]
        assert (
            int(client.get_inference_statistics("ensemble", **as_json)["model_stats"][0]["inference_count"])
            >= 2
        )

        with pytest.raises(InferenceServerException, match=r"(400|INVALID_ARGUMENT).*top_p"):
            client.infer("ensemble", make_inputs(protocol, text_input="1", top_p=2.0))
        with pytest.raises(InferenceServerException, match=r"501|UNIMPLEMENTED"):
            client.get_system_shared_memory_status()


def test_a_stream_interleaves_reports_errors_and_stops(client):
    stream = Stream(client)
    stream.send("bad", text_input="1", top_p=2.0)
    assert "top_p" in stream.next().message()
    stream.send("endless", text_input="6", stream=True)
    assert texts(stream.next())[0].startswith(" tick")
    stream.send("short", text_input="1", stream=True)
    assert "".join(texts(result)[0] for result in stream.until_final("short")) == OAKS

    stream.send("endless", stop=True)
    assert texts(stream.until_final("endless")[-1]) == []  # cut off, or it would have ended with data
    stream.send("last", text_input="1")
    client.stop_stream()  # half-closes, and waits for what is pending
    assert texts(stream.until_final("last")[0]) == [OAKS]


def test_a_cancelled_stream_cancels_its_requests(client):
    successes, failures = outcomes(client)
    stream = Stream(client)
    stream.send("1", text_input="6", stream=True)
    stream.next()
    client.stop_stream(cancel_requests=True)
    wait_for(lambda: outcomes(client) != (successes, failures), what="the request's end")
    assert outcomes(client) == (successes, failures + 1)


def test_a_stream_can_end_with_a_status(client):
    stream = Stream(client, headers={"triton_grpc_error": "true"})
    stream.send("1", text_input="1", top_p=2.0)
    error = stream.next()
    assert (error.status(), error.message()[:5]) == ("StatusCode.INVALID_ARGUMENT", "top_p")


@pytest.mark.parametrize(
    ("integer", "seed", "is_streamed"),
    [(np.uint32, 42, False), (np.uint32, 42, True), (np.int32, 0, True)],
    ids=["LangChain", "LangChain streaming", "LlamaIndex"],
)
def test_langchain_and_llamaindex(client, integer, seed, is_streamed):
    assert client.is_model_ready("ensemble")
    stream = Stream(client)
    stream.send(
        "4711",
        [tritonclient.grpc.InferRequestedOutput("text_output")],
        text_input="5",
        **{
            name: np.array([[value]], integer)
            for name, value in [("max_tokens", 100), ("top_k", 1), ("beam_width", 1)]
        },
        top_p=0.0,
        temperature=1.0,
        length_penalty=1.0,
        repetition_penalty=1.0,
        random_seed=np.array([[seed]], np.uint64),
        stream=is_streamed,
    )
    results = stream.until_final("4711")
    assert {result.as_numpy("text_output").shape for result in results} == {(1,)}
    assert "".join(texts(result)[0] for result in results) == " cat🐈 purrs"

    zero = np.zeros((1, 1), np.int32)
    stream.send(
        "4711", input_ids=zero, input_lengths=zero, request_output_len=zero.astype(np.uint32), stop=True
    )
    client.stop_stream()
    assert is_final(stream.next())


def test_litellm(server):
    url = f"{server.url}/v2/models/ensemble"
    parameters = {"max_tokens": 2000, "bad_words": [""], "stop_words": [""]}
    body = {"text_input": "1", "parameters": parameters, "stream": False}
    assert httpx.post(f"{url}/generate", json=body).json()["text_output"] == OAKS

    with httpx.stream("POST", f"{url}/generate_stream", json=body | {"stream": True}) as reply:
        chunks = [json.loads(line.removeprefix("data: ")) for line in reply.iter_lines() if line]
    assert "".join(chunk["text_output"] for chunk in chunks) == OAKS

    given = [("text_input", "BYTES", "1"), ("temperature", "INT32", 0), ("max_tokens", "INT32", 20)]
    inputs = [{"name": name, "shape": [1], "datatype": kind, "data": [value]} for name, kind, value in given]
    assert httpx.post(f"{url}/infer", json={"inputs": inputs}).json()["outputs"][0]["data"] == [OAKS]
