import subprocess
import sys
from pathlib import Path

import pytest

from stopline import StartupError, build
from stopline.app.graph.preflight import preflight
from stopline.app.graph.scaling import engine_options
from stopline.app.graph.settings import Settings
from stopline.deployments.engine.selection import count_local_gpus


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("max_batch_sise=4", "did you mean 'max_batch_size'"), ("model=/no/such/model", "is not a folder")],
)
def test_serve_run_fails_with_one_line_before_ray_starts(argument, cause, pytestconfig):
    serve = Path(sys.executable).with_name("serve")
    result = subprocess.run(
        [serve, "run", "app:build", argument], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("stopline: ")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(count_local_gpus() > 0, reason="is about a machine without GPUs")
@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"engine": "tensorrt"}, r"\[tensorrt\]|NVIDIA GPU"),
        ({"device": "cuda"}, "needs 1 NVIDIA GPU"),
        ({"max_seq_len": 10**6}, "context length"),
        ({"default_stop_regex": "("}, "default stop"),
        ({"criteria": {"mine": "no.such:Class"}}, "no.such"),
    ],
)
def test_a_program_can_catch_what_build_refuses(reciter, args, cause):
    with pytest.raises(StartupError, match=f"^stopline: .*({cause}).*$") as caught:
        build({"model": str(reciter), **args})
    assert not isinstance(caught.value, SystemExit)


def test_a_model_whose_files_break_the_checks_leaves_the_others(reciter, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": 5}')
    settings = Settings.parse({"models": [str(tmp_path), str(reciter)], "engine": "pytorch", "device": "cpu"})
    odd, good = preflight(settings)
    assert odd.reason.startswith("TypeError")
    assert good.info.task == "generate"


def test_a_group_larger_than_a_node_reserves_all_its_nodes_at_once():
    args = {"device": "cuda", "tensor_parallel_size": 8, "pipeline_parallel_size": 3, "ranks_per_node": 8}
    options = engine_options(
        Settings.parse({**args, "cpus_per_rank": 2, "engine_resources": '{"nvlink": 1}'})
    )
    assert options["placement_group_bundles"] == [{"CPU": 16, "GPU": 8, "nvlink": 1}] * 3
    assert options["placement_group_strategy"] == "STRICT_SPREAD"
    assert (options["ray_actor_options"]["num_cpus"], options["ray_actor_options"]["num_gpus"]) == (16, 8)
