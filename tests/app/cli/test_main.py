import socket
import subprocess
import sys

import pytest

from stopline import build
from stopline.app.cli.main import given_settings, main, parse
from stopline.app.cli.serve.addresses import Addresses
from stopline.app.graph import vllm_names
from stopline.app.graph.settings import Settings
from stopline.deployments.messages.errors import StartupError
from tests.support.cluster import free_port


def test_help_has_every_setting_and_loads_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stopline.app.cli", "serve", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    help_text = "".join(shown.stdout.split())
    for name, field in Settings.model_fields.items():
        assert f"--{name.replace('_', '-')}" in help_text
        assert "".join(field.description.split()) in help_text
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"ray", "torch", "transformers", "numpy", "huggingface_hub"}


def test_flags_mean_what_the_same_keys_mean_to_serve_run():
    flags = "--max-seq-len=64 --no-prefix-caching --log-prompts --kv-cache-memory 1GiB --eos-token-ids 1,2"
    assert Settings.parse(given_settings(parse(["serve", *flags.split()]))) == Settings(
        max_seq_len=64,
        prefix_caching=False,
        log_prompts=True,
        kv_cache_memory=2**30,
        eos_token_ids=(1, 2),
    )


def test_vllms_flags_are_aliases():
    flags = "--max-model-len 64 --max-num-seqs=4 -tp 2 --no-enable-prefix-caching"
    flags += " --served-model-name a b --dtype half"
    assert Settings.parse(given_settings(parse(["serve", *flags.split()]))) == Settings(
        max_seq_len=64,
        max_batch_size=4,
        tensor_parallel_size=2,
        prefix_caching=False,
        served_model_names=("a", "b"),
        dtype="float16",
    )


def test_all_advice_on_vllms_options_names_real_settings():
    for name in (*vllm_names.ALIASES, *vllm_names._ADVICE):
        with pytest.raises(StartupError, match=f"unknown setting '{name}'; (?!see docs)"):
            Settings.parse({name: "1"})
    with pytest.raises(StartupError, match="use cuda_graphs=false;"):
        Settings.parse({"enforce_eager": "true"})


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("serve --max_seq_len 8", "did you mean --max-seq-len?"),
        ("serve --enforce-eager", "use --no-cuda-graphs;"),
        ("serve --tokenizer-revision v1", "give --tokenizer as id@revision"),
        ("serve model=gpt2", "did you mean --model?"),
        ("serve gpt2", "did you mean --model gpt2?"),
        ("serve --api-key=hunter2", "STOPLINE_API_KEY"),
        ("serve --max-num-seq 4", "did you mean --max-batch-size?"),
        ("serve --gpu-memory-utilization 0.9", "use --kv-cache-fraction"),
        ("serve --tool-call-parser hermes", "leave it out"),
        ("serve --port 70000", "not a port"),
        ("", "stopline --help"),
    ],
)
def test_a_wrong_argument_gets_one_line(arguments, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    [line] = capsys.readouterr().err.splitlines()
    assert advice in line
    assert "hunter2" not in line


def serve(*arguments):
    return main(["serve", "--port", str(free_port()), "--grpc-port", str(free_port()), *arguments])


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port_gets_one_line(flag, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert serve(flag, str(port)) == 1
    assert capsys.readouterr().err == f"stopline: port {port} is in use: choose another with {flag}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--max-batch-size 0", "max_batch_size='0'"),
        ("--port 8123 --grpc-port 8123", "both 8123"),
        ("--host a..b", "not an address"),
    ],
)
def test_a_wrong_value_gets_one_line(arguments, cause, capsys):
    assert serve(*arguments.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(("key", "warns"), [(None, True), ("secret", False)])
def test_an_open_host_warns_and_a_misspelt_model_gets_one_line(key, warns, monkeypatch, capfd):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if key:
        monkeypatch.setenv("STOPLINE_API_KEY", key)
    assert serve("--host", "0.0.0.0", "--model", "HuggingFaceTB/SmolLM2-Instrct") == 1
    *warnings, progress, error = capfd.readouterr().err.splitlines()
    assert ["Set STOPLINE_API_KEY" in warning for warning in warnings] == [True] * warns
    assert "Finding" in progress
    assert error.startswith("stopline: model 'HuggingFaceTB/SmolLM2-Instrct'")


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_stops_either_start(key, monkeypatch, capsys):
    monkeypatch.setenv("STOPLINE_API_KEY", key)
    assert serve() == 1
    assert "STOPLINE_API_KEY is empty" in capsys.readouterr().err
    with pytest.raises(StartupError, match="STOPLINE_API_KEY is empty"):
        build({})


def test_addresses_are_spelled_for_a_client():
    assert Addresses("0.0.0.0", 80, 81).url == "http://127.0.0.1:80"
    assert (Addresses("::", 80, 81).url, Addresses("::", 80, 81).grpc) == ("http://[::1]:80", "[::]:81")
    assert Addresses("localhost", free_port(), free_port()).resolve().host == "127.0.0.1"
