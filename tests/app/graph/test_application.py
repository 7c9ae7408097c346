import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from stopline import StartupError, build
from stopline.app.control.publishing import find_rules
from stopline.app.control.state import FleetState, Revision
from stopline.app.graph.preflight import preflight
from stopline.app.graph.scaling import engine_options
from stopline.app.graph.settings import Settings
from stopline.app.graph.stages import bind_model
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
        ({"prefill_replicas": 1, "prefix_caching": False}, "prefill_replicas needs prefix_caching"),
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


def test_prefill_groups_are_a_deployment_with_its_own_size_and_rules(reciter):
    args = {
        "model": str(reciter),
        "device": "cpu",
        "max_prefill_replicas": 3,
        "prefill_tensor_parallel_size": 2,
    }
    [model], placed = preflight(settings := Settings.parse(args)), {}

    def place(deployment, name, options, *arguments):
        placed[name] = arguments
        return SimpleNamespace(deployment_name=name)

    subgraph = bind_model(model, "build", place, has_suffix=False, is_alone=True)
    assert (placed["Engine"][2].num_ranks, *placed["Engine"][-2:]) == (1, "decode", None)
    assert (placed["Prefill"][2].num_ranks, *placed["Prefill"][-2:]) == (2, "prefill", subgraph.engine)
    state = FleetState("build", settings, settings, (Revision(settings, subgraph),))
    assert find_rules(state, "Ingress")["Prefill"][:3] == (0, 3, None)
    assert find_rules(state.changing("Engine", held_at=1), "Ingress")["Prefill"][:2] == (0, 0)


def test_a_group_larger_than_a_node_reserves_all_its_nodes_at_once():
    args = {"device": "cuda", "tensor_parallel_size": 8, "pipeline_parallel_size": 3, "ranks_per_node": 8}
    options = engine_options(
        Settings.parse({**args, "cpus_per_rank": 2, "engine_resources": '{"nvlink": 1}'})
    )
    assert options["placement_group_bundles"] == [{"CPU": 16, "GPU": 8, "nvlink": 1}] * 3
    assert options["placement_group_strategy"] == "STRICT_SPREAD"
    assert (options["ray_actor_options"]["num_cpus"], options["ray_actor_options"]["num_gpus"]) == (16, 8)
