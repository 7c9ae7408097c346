import pytest
from google.protobuf.json_format import ParseDict
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.support.triton import OAKS, HttpClient

MODELS = ["ensemble", "tensorrt_llm_bls", "tensorrt_llm", "preprocessing", "postprocessing"]


@pytest.mark.parametrize("model", MODELS)
async def test_metadata_and_config_agree_on_both_transports(http, rpc, model):
    metadata = (await http.get(f"/v2/models/{model}")).json()
    config = (await http.get(f"/v2/models/{model}/versions/1/config")).json()
    for side in ("input", "output"):
        assert [(each["name"], each["shape"]) for each in metadata[f"{side}s"]] == [
            (each["name"], [-1, *each["dims"]]) for each in config[side]
        ]
    assert (await rpc.get_model_config(model)).config == ParseDict(config, ModelConfig())
    over_grpc = await rpc.get_model_metadata(model)
    assert over_grpc == ParseDict(metadata, type(over_grpc)())


@pytest.mark.parametrize(
    ("model", "name", "data_type", "dims", "optional"),
    [
        ("ensemble", "text_input", "TYPE_STRING", [1], False),
        ("ensemble", "max_tokens", "TYPE_INT32", [1], True),
        ("ensemble", "min_length", "TYPE_INT32", [1], True),
        ("ensemble", "pad_id", "TYPE_INT32", [1], True),
        ("ensemble", "random_seed", "TYPE_UINT64", [1], True),
        ("ensemble", "temperature", "TYPE_FP32", [1], True),
        ("ensemble", "stream", "TYPE_BOOL", [1], True),
        ("ensemble", "stop_words", "TYPE_STRING", [-1], True),
        ("ensemble", "stop_criteria", "TYPE_STRING", [-1], True),
        ("tensorrt_llm", "input_ids", "TYPE_INT32", [-1], True),
        ("tensorrt_llm", "stop_words_list", "TYPE_INT32", [2, -1], True),
        ("tensorrt_llm", "stop", "TYPE_BOOL", [1], True),
        ("postprocessing", "TOKENS_BATCH", "TYPE_INT32", [-1, -1], False),
    ],
)
async def test_inputs_have_tritons_types(http, model, name, data_type, dims, optional):
    config = (await http.get(f"/v2/models/{model}/config")).json()
    (found,) = [each for each in config["input"] if each["name"] == name]
    assert (found["data_type"], found["dims"], found["optional"]) == (data_type, dims, optional)


async def test_the_operators_names_may_hold_slashes(configure, reciter):
    http = configure(served_model_names=("team/llama", "preprocessing"))
    index = (await http.post("/v2/repository/index")).json()
    assert [entry["name"] for entry in index] == [*MODELS, "team/llama", str(reciter)]
    for path in ("team/llama", "team%2Fllama", "team/llama/versions/1", str(reciter)):
        assert (await http.generate(path, text_input="1")).json()["text_output"] == OAKS
        assert (await http.get(f"/v2/models/{path}/ready")).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2", 200),
        ("GET", "/v2/health/live", 200),
        ("GET", "/v2/health/ready", 200),
        ("GET", "/v2/models/nope/ready", 400),
        ("GET", "/v2/models/nope", 404),
        ("GET", "/v2/models/nope/stats", 404),
        ("GET", "/v2/models/ensemble/versions/2/config", 404),
        ("GET", "/v2/models/ensemble/generate", 405),
        ("POST", "/v2/models/nope/generate", 404),
        ("POST", "/v2/repository/models/ensemble/load", 200),
        ("POST", "/v2/repository/models/nope/load", 404),
        ("POST", "/v2/repository/models/ensemble/unload", 501),
        ("GET", "/v2/systemsharedmemory/status", 501),
        ("GET", "/v2/models/ensemble/trace/setting", 501),
    ],
)
async def test_statuses(http, method, path, status):
    reply = await http.request(method, path, json={} if method == "POST" else None)
    assert reply.status_code == status
    assert status <= 400 or list(reply.json()) == ["error"]


async def test_a_server_that_is_not_ready(http, rpc, service):
    async def is_ready():
        return False

    service.is_ready = is_ready
    paths = ("health/live", "health/ready", "models/ensemble/ready")
    assert [(await http.get(f"/v2/{path}")).status_code for path in paths] == [200, 400, 400]
    assert (await http.post("/v2/repository/index", json={"ready": True})).json() == []
    assert {model.state for model in (await rpc.get_model_repository_index()).models} == {"UNAVAILABLE"}
    assert not await rpc.is_server_ready()


@pytest.mark.usefixtures("service")
async def test_both_transports_report_the_same_counts(http, rpc):
    await http.generate(text_input=["1", "2"])
    await http.generate(text_input="1", top_p=2)
    await http.generate(text_input="1", stop_regex="(")

    everything = (await http.get("/v2/models/stats")).json()["model_stats"]
    assert [model["inference_count"] for model in everything[:2]] == [2, 0]
    (counts,) = (await rpc.get_inference_statistics("ensemble")).model_stats
    assert (counts.inference_stats.success.count, counts.inference_stats.fail.count) == (1, 2)
    assert counts.inference_stats.success.ns > 0


async def test_only_health_is_open_without_the_key(service):
    http = HttpClient(service, "secret")
    paths = ("/v2/health/live", "/v2/health/ready", "/v2", "/v2/models/ensemble/ready")
    assert [(await http.get(path)).status_code for path in paths] == [200, 200, 401, 401]


async def test_llamaindex_can_work_out_the_concurrency(service, rpc):
    groups = (await rpc.get_model_config("ensemble", as_json=True))["config"]["instance_group"]
    assert sum(group["count"] * len(group["gpus"]) for group in groups) == service.settings.max_batch_size
