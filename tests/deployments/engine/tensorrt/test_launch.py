import json
import os
import shutil
import subprocess
import sys

import pytest

from stopline.deployments.engine.tensorrt import launch
from stopline.deployments.engine.tensorrt.config import TensorRTConfig, TensorRTSpec
from stopline.deployments.engine.tensorrt.llm.arguments import build_arguments, check_settings
from stopline.deployments.engine.tensorrt.versions import Release
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from tests.support.reciter import PIECES

OLD, NEW = Release("1.2.1"), Release("1.3.0")
INFO = ModelInfo(identity="", max_seq_len=512, vocab_size=10, eos_token_ids=())


@pytest.fixture
def bare_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return str(tmp_path / "bare" / "bin" / "python")


def complaint(call, *arguments):
    with pytest.raises(StartupError) as caught:
        call(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def check(**settings):
    launch.check(ModelConfig(), TensorRTConfig(**settings), INFO)


def arguments_for(model, max_seq_len=512, **settings):
    model, engine = ModelConfig(model=str(model)), TensorRTConfig(**settings)
    spec = TensorRTSpec(
        model=model, engine=engine, max_seq_len=max_seq_len, vocab_size=len(PIECES), link_path=""
    )
    return build_arguments(spec, NEW)


def test_a_missing_package_names_the_extra(bare_python):
    assert "[tensorrt]" in complaint(lambda: check(rank_python=bare_python))
    assert not launch.is_available(TensorRTConfig(rank_python=bare_python))


def test_the_package_is_found_without_being_imported(install, tmp_path):
    install("1.3.0rc29")
    next(tmp_path.glob("*/tensorrt_llm/__init__.py")).write_text("raise SystemExit(1)")
    check()
    assert launch.is_available(TensorRTConfig())


def test_an_unsupported_version_is_named(install):
    install("1.1.0")
    assert "1.1.0 is not supported" in complaint(check)
    assert not launch.is_available(TensorRTConfig())


def test_another_python_is_told_what_it_lacks(install, bare_python):
    install("1.2.1")
    message = complaint(lambda: check(rank_python=bare_python))
    assert f"{bare_python} -m pip install" in message
    assert "msgspec" in message


def test_the_library_reports_no_usage_unless_the_user_lets_it(monkeypatch):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    assert launch.environment(TensorRTConfig())["TRTLLM_NO_USAGE_STATS"] == "1"
    monkeypatch.setenv("TRTLLM_NO_USAGE_STATS", "0")
    assert launch.environment(TensorRTConfig())["TRTLLM_NO_USAGE_STATS"] == "0"


def test_a_program_that_is_no_python_is_refused():
    assert "rank_python" in complaint(lambda: check(rank_python="false"))


def test_a_missing_launcher_is_named(install, monkeypatch):
    if launch.is_available(TensorRTConfig()):
        pytest.skip("the real launcher is installed")
    path = os.environ["PATH"]
    install("1.2.1")
    monkeypatch.setenv("PATH", path)
    assert "trtllm-llmapi-launch" in complaint(check)


def test_the_launchers_need_of_openssl_is_named(install, monkeypatch):
    install("1.2.1")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **where: name != "openssl" and which(name, **where))
    assert "openssl" in complaint(check)


LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


@pytest.mark.parametrize(
    ("config", "settings", "kibibytes"),
    [
        (LLAMA_8B, {}, 128),
        ({"text_config": LLAMA_8B}, {"tensor_parallel_size": 16}, 16),
        (LLAMA_8B, {"pipeline_parallel_size": 2, "kv_cache_dtype": "fp8"}, 32),
        (LLAMA_8B | {"layer_types": ["linear_attention"] * 24 + ["full_attention"] * 8}, {}, 32),
        (LLAMA_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, {"tensor_parallel_size": 8}, 36),
    ],
)
def test_kv_cache_memory_becomes_a_number_of_tokens(tmp_path, config, settings, kibibytes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = arguments_for(tmp_path, kv_cache_memory=1000 * kibibytes * 1024, **settings)
    assert arguments["kv_cache_config"]["max_tokens"] == 992  # whole blocks


@pytest.mark.parametrize(
    ("version", "is_1_2"),
    [("1.2.1", True), ("1.2.2.post1", True), ("1.3.0rc15", False), ("1.3.1+local", False)],
)
def test_versions_belong_to_a_release(version, is_1_2):
    assert Release(version).runs_prebuilt_engines == is_1_2


@pytest.mark.parametrize("version", ["0.21.0", "1.2.0", "1.4.0rc1", "1.30.0", "2.3.0"])
def test_other_versions_are_refused(version):
    assert version in complaint(Release, version)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_batch_tokens": 16}, "at least 32"),
        ({"prompt_lookup_tokens": 2, "speculative_config": {"decoding_type": "MTP"}}, "not both"),
        ({"prompt_lookup_tokens": 2, "pipeline_parallel_size": 2}, "cannot combine"),
        ({"speculative_config": {}}, "decoding_type"),
        ({"tensorrt_args": {"max_num_tokens": 5}}, "use the setting max_batch_tokens"),
        ({"tensorrt_args": {"orchestrator_type": "ray"}}, "Stopline depends on it"),
        (
            {"tensorrt_args": {"kv_cache_config": {"dtype": "nvfp4"}}, "kv_cache_dtype": "fp8"},
            "kv_cache_dtype",
        ),
        ({"tensorrt_args": {"guided_decoding_backend": "xgrammar"}}, "llguidance"),
        ({"tensorrt_args": {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}}}, "2048"),
        ({"expert_parallel_size": 2}, "must divide"),
        ({"tensorrt_args": {"kv_cache_config": 3}}, "JSON object"),
        ({"tensorrt_engine_dir": "/no/such/folder"}, "trtllm-build"),
        ({"tensorrt_engine_dir": "/no/such/folder", "dtype": "float16"}, "dtype does not apply"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, expected):
    assert expected in complaint(check_settings, TensorRTConfig(**settings), OLD, 512)


def test_a_prebuilt_engine_must_fit_the_settings(tmp_path):
    built = {"max_seq_len": 256, "max_batch_size": 8}
    config = {"pretrained_config": {"mapping": {"tp_size": 2}}, "build_config": built}
    (tmp_path / "config.json").write_text(json.dumps(config))
    single = TensorRTConfig(tensorrt_engine_dir=str(tmp_path))
    double = single.model_copy(update={"tensor_parallel_size": 2})

    assert "tensor_parallel_size=2" in complaint(check_settings, single, OLD, 256)
    assert "max_seq_len=256" in complaint(check_settings, double, OLD, 512)
    assert "runs no prebuilt engines" in complaint(check_settings, double, NEW, 256)
    check_settings(double, OLD, 256)
    arguments = arguments_for("a/model-that-is-never-fetched", tensorrt_engine_dir=str(tmp_path))
    assert (arguments["model"], arguments["max_batch_size"]) == (str(tmp_path), 8)


def test_prebuilt_engines_may_be_in_the_home_folder_and_need_no_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    engine = TensorRTConfig(tensorrt_engine_dir="~")
    launch.fetch_weights(ModelConfig(model=str(tmp_path)), engine)
    assert engine.prebuilt_folder == tmp_path


def test_settings_become_arguments(reciter):
    arguments = arguments_for(
        reciter,
        max_seq_len=10_000,
        tensor_parallel_size=4,
        pipeline_parallel_size=2,
        ranks_per_node=4,
        dtype="bfloat16",
        max_batch_size=7,
        chunked_prefill=False,
        prefix_caching=False,
        kv_cache_fraction=0.5,
        kv_cache_memory="1GiB",
        kv_cache_dtype="fp8",
        kv_cache_host_memory="2GiB",
        expert_parallel_size=2,
        attention_data_parallel=True,
        tensorrt_args={"stream_interval": 4, "kv_cache_config": {"tokens_per_block": 64}},
    )
    assert arguments == {
        "model": str(reciter),
        "tokenizer": str(reciter),
        "skip_tokenizer_init": False,
        "guided_decoding_backend": "llguidance",
        "moe_expert_parallel_size": 2,
        "enable_attention_dp": True,
        "trust_remote_code": False,
        "dtype": "bfloat16",
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "gpus_per_node": 4,
        "max_batch_size": 7,
        "max_num_tokens": 10_000,  # a whole prompt
        "max_seq_len": 10_000,
        "max_input_len": 10_000,
        "enable_chunked_prefill": False,
        "enable_iter_perf_stats": True,
        "cuda_graph_config": {"enable_padding": True, "max_batch_size": 7},
        "stream_interval": 4,
        "kv_cache_config": {
            "enable_block_reuse": False,
            "free_gpu_memory_fraction": 0.5,
            "max_gpu_total_bytes": 2**30,
            "dtype": "fp8",
            "host_cache_size": 2**31,
            "tokens_per_block": 64,
            "max_tokens": 2**30 // 128,  # keys and values of 2 heads of 32 bytes
        },
    }


def test_a_default_is_not_passed_since_it_would_override_the_models(reciter):
    assert not {"dtype", "enable_attention_dp"} & arguments_for(reciter).keys()
    assert arguments_for(reciter)["kv_cache_config"].keys() == {"event_buffer_max_size"}


def test_the_pass_through_can_undo_nothing_that_we_depend_on(reciter):
    for name in arguments_for(reciter).keys() - {
        "cuda_graph_config",
        "kv_cache_config",
        "guided_decoding_backend",
    }:
        assert "cannot set" in complaint(check_settings, TensorRTConfig(tensorrt_args={name: 1}), OLD, 512)


def test_further_arguments_may_come_from_an_options_file(reciter, tmp_path):
    options = tmp_path / "options.yaml"
    text = "cuda_graph_config:\r\n  batch_sizes: [1, 64]\r\nguided_decoding_backend: null\r\n"
    options.write_text(text, encoding="utf-8-sig")
    arguments = arguments_for(reciter, tensorrt_args=str(options))
    assert arguments["cuda_graph_config"] == {"enable_padding": True, "batch_sizes": [1, 64]}
    assert arguments["skip_tokenizer_init"]
    with pytest.raises(ValueError, match="neither a JSON object nor a YAML file"):
        TensorRTConfig(tensorrt_args=str(tmp_path / "missing.yaml"))


def test_a_tokenizer_that_guided_decoding_cannot_read_does_not_stop_the_start(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "guided_decoding_backend" not in arguments_for(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "guided_decoding_backend" not in arguments_for(tmp_path)
