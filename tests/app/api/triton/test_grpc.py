import asyncio
from unittest import mock

import grpc
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import InferenceServerException

from stopline.app.api.triton.grpc.servicer import OPEN_RPCS, SERVICE
from tests.support.triton import OAKS, grpc_client, is_final, make_inputs, make_servicer, texts
from tests.support.waiting import eventually

ENDLESS = {"text_input": "6", "stream": True}
SLOW_STEP_S = 0.02  # at this pace, an endless answer outlasts any wait for an idle engine


class Stream:
    """Sends requests when told to, and gathers what comes back under each id."""

    def __init__(self, client, **options):
        self._requests = asyncio.Queue()
        self.responses = client.stream_infer(self._each_request(), **options)

    async def _each_request(self):
        while request := await self._requests.get():
            yield request

    def send(self, request_id, model="ensemble", **values):
        inputs = make_inputs(tritonclient.grpc, **values)
        self._requests.put_nowait({"model_name": model, "request_id": request_id, "inputs": inputs})

    async def finish(self):
        self._requests.put_nowait(None)
        results, errors = {}, []
        async for result, error in self.responses:
            if error:
                errors.append(error.message())
            else:
                results.setdefault(result.get_response().id, []).append(result)
        return results, errors


def joined(results):
    assert [is_final(result) for result in results] == [False] * (len(results) - 1) + [True]
    return "".join(text for result in results for text in texts(result))


def context(peer="ipv4:127.0.0.1:1", **metadata):
    given = {"peer": peer, "invocation_metadata": list(metadata.items()), "trailing_metadata": []}
    return mock.Mock(**{f"{name}.return_value": value for name, value in given.items()})


def typed_request(request_id="", prompt=b"1"):
    request = pb.ModelInferRequest(model_name="ensemble", id=request_id)
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1]).contents.bytes_contents.append(prompt)
    return request


async def test_model_infer(rpc):
    inputs = make_inputs(tritonclient.grpc, text_input="1", colour=3)
    result = await rpc.infer("ensemble", inputs, request_id="7", parameters={"max_tokens": 2})
    assert (texts(result), texts(result, "finish_reason")) == ([" Oaks have"], ["length"])
    assert result.get_response().id == "7"
    assert "colour" in result.get_response().parameters["warning"].string_param


async def test_typed_contents(service):
    request = typed_request()
    request.inputs.add(name="max_tokens", datatype="UINT64", shape=[1, 1]).contents.uint64_contents.append(1)
    response = await make_servicer(service).ModelInfer(request.SerializeToString(), context())
    assert response.raw_output_contents[0] == b"\x05\0\0\0 Oaks"


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"\xff\xff", "INVALID_ARGUMENT"),
        (typed_request(prompt=b"\xff").SerializeToString(), "INVALID_ARGUMENT"),
        (typed_request("x" * 2000).SerializeToString(), "INVALID_ARGUMENT"),
        (
            typed_request().SerializeToString()
            + pb.ModelInferRequest(raw_input_contents=[b""]).SerializeToString(),
            "INVALID_ARGUMENT",
        ),
        (pb.ModelInferRequest(model_name="nope").SerializeToString(), "NOT_FOUND"),
        (bytes(2**24 + 1), "RESOURCE_EXHAUSTED"),
    ],
    ids=["junk", "not UTF-8", "long id", "raw and typed", "unknown model", "too large"],
)
async def test_a_bad_message_gets_its_status(service, data, code):
    call = context()
    await make_servicer(service).ModelInfer(data, call)
    call.set_code.assert_called_once_with(grpc.StatusCode[code])


async def test_requests_interleave_and_an_error_leaves_the_stream_open(rpc):
    stream = Stream(rpc)
    stream.send("a", text_input="1", stream=True)
    stream.send("bad", text_input="1", top_p=2.0)
    stream.send("late", text_input="1", stop_regex="(")
    stream.send("b", text_input="3", stream=True, stop_words="yes")
    stream.send("c", "tensorrt_llm", text_input="1")
    results, errors = await stream.finish()

    assert {key: joined(each) for key, each in results.items()} == {
        "a": OAKS,
        "b": " Well hello, ",
        "c": OAKS,
    }
    assert len(results["a"]) > len(results["c"]) == 1
    assert texts(results["b"][-1], "stop_reason") == ["yes"]
    assert ["top_p" in errors[0], "stop_regex" in errors[1]] == [True, True]


async def test_an_error_carries_its_id_and_the_final_flag(service):
    async def requests():
        yield typed_request("7", b"\xff").SerializeToString()

    (message,) = [each async for each in make_servicer(service).ModelStreamInfer(requests(), context())]
    assert ("UTF-8" in message.error_message, message.infer_response.id) == (True, "7")
    assert message.infer_response.parameters["triton_final_response"].bool_param


async def test_triton_grpc_error_ends_the_stream_with_a_status(rpc, service):
    service.group.step_s = SLOW_STEP_S
    stream = Stream(rpc, headers={"triton_grpc_error": "true"})
    stream.send("a", **ENDLESS)
    stream.send("b", text_input="1", top_p=2.0)
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        await stream.finish()
    await service.group.wait_until_idle()


async def test_a_stop_request_cancels_only_its_own_id_on_its_own_stream(rpc, service):
    service.group.step_s = SLOW_STEP_S
    mine, theirs = Stream(rpc), Stream(rpc)
    mine.send("1", **ENDLESS)
    mine.send("2", **ENDLESS)
    theirs.send("1", **ENDLESS)
    await asyncio.gather(anext(mine.responses), anext(theirs.responses))
    await eventually(lambda: service.group.stats.running == 3)

    mine.send("1", "tensorrt_llm", stop=True)
    await eventually(lambda: service.group.stats.running == 2)
    for request_id in ("2", "unknown", ""):
        mine.send(request_id, stop=True)
    results, errors = await mine.finish()
    finals = {key: sum(map(is_final, each)) for key, each in results.items()}
    assert finals == {"1": 2, "2": 2, "unknown": 1}
    assert ["needs the id" in error for error in errors] == [True]
    await eventually(lambda: service.group.stats.running == 1)

    theirs.responses.cancel()
    await service.group.wait_until_idle()


async def test_a_stalled_reader_holds_no_place_in_the_engine_and_loses_nothing(service):
    async def requests():
        request = typed_request(prompt=b"6")
        request.parameters["stream"].bool_param = True
        request.parameters["max_tokens"].int64_param = 100
        yield request.SerializeToString()

    responses = make_servicer(service).ModelStreamInfer(requests(), context())
    messages = [await anext(responses)]
    await service.group.wait_until_idle()
    messages += [each async for each in responses]
    text = b"".join(each.infer_response.raw_output_contents[0][4:] for each in messages)
    assert (text, len(messages) < 50) == (b" tick tock" * 50, True)


async def test_cancelling_a_batch_of_unlike_rows_frees_them_all(rpc, service):
    service.group.step_s = SLOW_STEP_S
    stream = Stream(rpc)
    stream.send("a", text_input=[["6"], ["6"]], max_tokens=[[4000], [4001]], stream=True)
    await anext(stream.responses)
    assert service.group.stats.running == 2
    stream.responses.cancel()
    await service.group.wait_until_idle()


async def test_the_key_guards_every_rpc_but_health(service):
    servicer = make_servicer(service, "secret")
    for method in SERVICE.methods:
        call = context(authorization="Bearer wrong")
        if method.client_streaming:
            with pytest.raises(RuntimeError):
                await anext(servicer.ModelStreamInfer(None, call))
        else:
            await getattr(servicer, method.name)(b"", call)
        refusals = [] if method.name in OPEN_RPCS else [mock.call(grpc.StatusCode.UNAUTHENTICATED)]
        assert call.set_code.mock_calls == refusals

    async with grpc_client(service, "secret") as client:
        for headers in ({"authorization": "Bearer secret"}, {"x-api-key": "secret"}):
            assert await client.is_model_ready("ensemble", headers=headers)


@pytest.mark.parametrize(
    ("peer", "is_let_in"),
    [
        ("ipv4:127.0.0.1:5", True),
        ("ipv6:%5B::1%5D:5", True),
        ("ipv4:192.0.2.1:5", False),
        ("ipv6:%5B::11%5D:5", False),
    ],
)
async def test_grpc_local_only(service, configure, peer, is_let_in):
    configure(grpc_local_only=True)
    assert (await make_servicer(service).ServerLive(b"", context(peer))).live == is_let_in


async def test_unsupported_rpcs(rpc):
    for call in (
        rpc.unload_model("ensemble"),
        rpc.get_log_settings(),
        rpc.load_model("ensemble", config="{}"),
    ):
        with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
            await call
