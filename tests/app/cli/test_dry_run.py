import json
import shlex

from stopline.app.cli.main import main


def dry_run(reciter, flags):
    return main(["serve", "--dry-run", "--model", str(reciter), *shlex.split(flags)])


def test_it_prints_the_mpirun_line_and_the_arguments_without_the_library(reciter, tmp_path, capsys):
    (options := tmp_path / "options.yaml").write_text("kv_cache_config:\n  tokens_per_block: 64\n")
    flags = "--engine tensorrt -tp 4 --pipeline-parallel-size 2 --ranks-per-node 4 --expert-parallel-size 2"
    flags += " --attention-data-parallel --kv-cache-dtype fp8 --kv-cache-host-memory 1GiB"
    assert dry_run(reciter, f"{flags} --tensorrt-args {shlex.quote(str(options))}") == 0
    command, _, rest = capsys.readouterr().out.partition("# The arguments of LLM.")
    assert "mpirun -n 8 " in command
    assert "--host NODE0:4,NODE1:4" in command
    assert "trtllm-llmapi-launch" in command
    arguments = json.loads(rest.partition("\n")[2])
    cache = {"dtype": "fp8", "host_cache_size": 2**30, "tokens_per_block": 64, "event_buffer_max_size": 16384}
    assert arguments["kv_cache_config"] == cache
    assert (arguments["moe_expert_parallel_size"], arguments["enable_attention_dp"]) == (2, True)
    assert "disable_overlap_scheduler" not in arguments


def test_it_shows_no_variable_that_the_ranks_merely_inherit(reciter, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert dry_run(reciter, "--engine pytorch") == 0
    shown = capsys.readouterr().out
    assert "mpirun -n 1 " in shown
    assert "hf_secret" not in shown


def test_it_refuses_what_a_start_would(reciter, capsys):
    assert dry_run(reciter, "--engine tensorrt -tp 4 --expert-parallel-size 3") == 1
    assert capsys.readouterr().err == "stopline: expert_parallel_size must divide tensor_parallel_size\n"
