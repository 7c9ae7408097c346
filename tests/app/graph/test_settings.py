import pytest

from stopline.app.graph.settings import Settings
from stopline.deployments.messages.config import EngineConfig
from stopline.deployments.messages.errors import StartupError


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("tensor_parallel_size", "4", 4),
        ("trust_remote_code", "True", True),
        ("kv_cache_memory", "1.5 GiB", 3 * 2**29),
        ("eos_token_ids", "2, 7", (2, 7)),
        ("eos_token_ids", "[2,7]", (2, 7)),
        ("eos_token_ids", 2, (2,)),
        ("served_model_names", "a,b/c", ("a", "b/c")),
        ("default_stop", "[INST], then", ("[INST], then",)),
        ("default_stop", '["a", "\\n"]', ("a", "\n")),
        ("default_stop_criteria", '[{"type": "json"}]', ({"type": "json"},)),
    ],
)
def test_values_are_read_as_a_command_line_gives_them(key, typed, value):
    assert getattr(Settings.parse({key: typed}), key) == value


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            {"tensor_paralel_size": "2"},
            "unknown setting 'tensor_paralel_size'; did you mean 'tensor_parallel_size'",
        ),
        ({"engine": "vllm"}, "engine='vllm'.*'auto', 'tensorrt', 'pytorch' or 'simulated'"),
        ({"max_batch_size": "0"}, "max_batch_size='0'.*greater than or equal to 1"),
        ({"stall_timeout_s": "nan"}, "stall_timeout_s"),
        ({"criteria": "{oops"}, "criteria"),
        ({"min_replicas": 3, "max_replicas": 2}, "max_replicas must be at least min_replicas"),
        ({"api_key": "hunter2"}, "^set the API key in STOPLINE_API_KEY: Serve logs its arguments$"),
    ],
)
def test_a_wrong_setting_gets_one_line(args, message):
    with pytest.raises(StartupError, match=message) as error:
        Settings.parse(args)
    assert "\n" not in str(error.value)


def test_a_stage_gets_its_own_part():
    part = Settings.parse({"tensor_parallel_size": 2, "max_n": 3}).part(EngineConfig)
    assert part == EngineConfig(tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("engine", "key", "value", "owner"),
    [
        ("pytorch", "pipeline_parallel_size", 2, "tensorrt"),
        ("pytorch", "speculative_config", {"decoding_type": "NGram"}, "tensorrt"),
        ("pytorch", "tensorrt_engine_dir", "engines", "tensorrt"),
        ("pytorch", "tensorrt_args", {"a": 1}, "tensorrt"),
        ("tensorrt", "quantization", "int8", "pytorch"),
    ],
)
def test_a_backend_takes_its_own_settings_and_refuses_the_others(engine, key, value, owner):
    assert getattr(Settings.parse({"engine": owner, key: value}).backend_part(), key) == value
    with pytest.raises(StartupError, match=f"{key} is not a setting of engine={engine}.*engine={owner}"):
        Settings.parse({"engine": engine, key: value}).backend_part()


def test_entries_of_models_override_the_top_level_settings():
    models = '["a/b", {"model": "a/b", "served_model_names": "small", "max_batch_size": 2}]'
    first, second = Settings.parse(
        {"models": models, "max_batch_size": "9", "kv_cache_memory": "1MiB"}
    ).entries()
    assert (first.model_names, first.max_batch_size, first.kv_cache_memory) == (("a/b",), 9, 2**20)
    assert (second.model_names, second.max_batch_size, second.models) == (("small", "a/b"), 2, ())


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("a", "the name 'a' is taken"),
        ({"max_n": 1}, "it names no model"),
        ({"model": "b", "placement": "split"}, "placement holds for the whole server"),
        ({"model": "b", "max_batch_sise": 1}, "did you mean 'max_batch_size'"),
    ],
)
def test_a_wrong_entry_of_models_is_named(second, cause):
    with pytest.raises(StartupError, match=rf"^models\[1\]: .*{cause}"):
        Settings.parse({"models": ["a", second]})
