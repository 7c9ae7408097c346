"""Every architecture against transformers' logits, by both routes, alone and split over ranks."""

import json
import os
import subprocess
import sys

import pytest
import torch

from stopline.deployments.engine import mpirun
from stopline.deployments.engine.pytorch import launch
from stopline.deployments.engine.pytorch.architectures import ARCHITECTURES
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.pytorch.runner import load_model
from tests.support.tiny_models import CASES, make_spec, run_steps, save_checkpoint

COMPILERS = {"native": os.environ.get("CC", "cc"), "no-compiler": "false"}
UNFUSED = ("gpt2", "llama-relu")
IDLE_S = 1.5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("architectures")


@pytest.fixture(scope="module")
def references(folder):
    return {case: save_checkpoint(case, folder / case) for case in CASES}


@pytest.fixture(scope="module")
def results(folder, references):
    """One MPI job runs them all, since starting it takes longer than they do."""

    def job(case, route="native", **options):
        return {"model": str(folder / case), "compilers": [COMPILERS[route]] * 2, **options}

    jobs = {
        "fresh": job("gemma3"),
        "idle": job("gemma3", idle_s=IDLE_S),
        **{f"{case} {route}": job(case, route) for route in reversed(COMPILERS) for case in CASES},
        "gloo": job("llama-biased", "no-compiler", collectives="gloo"),
        "one compiler": job("gemma3") | {"compilers": list(COMPILERS.values())},
        "too small for one rank": job("llama", kv_cache_memory=200_000),
    }
    (folder / "jobs.json").write_text(json.dumps(jobs))
    engine = PyTorchConfig(tensor_parallel_size=2)
    command = [sys.executable, "-m", "mpi4py", "-m", "tests.support.rank_job", str(folder)]
    exported = mpirun.rank_environment(engine) | launch.environment(engine)
    (folder / "mpi").mkdir()
    arguments, environment = mpirun.build_call(engine, command, exported, folder / "mpi", None)
    subprocess.run(arguments, env=environment, check=True, stdin=subprocess.DEVNULL, start_new_session=True)
    return torch.load(folder / "results.pt")


def assert_same_logits(logits, reference):
    torch.testing.assert_close(logits, reference, atol=5e-5, rtol=0)


def test_every_row_of_the_table_has_a_case():
    assert {model_type for model_type, _ in CASES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("route", COMPILERS)
@pytest.mark.parametrize("case", CASES)
def test_one_rank(folder, references, monkeypatch, case, route):
    monkeypatch.setenv("CC", COMPILERS[route])
    model = load_model(make_spec(folder / case))
    assert ("native kernels" in model.description) == (route == "native")
    assert ("fused" in model.description) == (route == "native" and case not in UNFUSED)
    assert_same_logits(run_steps(model), references[case])


@pytest.mark.parametrize("route", COMPILERS)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks(results, references, case, route):
    assert_same_logits(results[f"{case} {route}"]["logits"], references[case])


def test_fused_ranks_never_import_transformers(results, references):
    assert results["fresh"]["has_transformers"] == [False, False]
    assert_same_logits(results["fresh"]["logits"], references["gemma3"])


def test_sums_through_torch_distributed_as_on_gpus(results, references):
    assert_same_logits(results["gloo"]["logits"], references["llama-biased"])


def test_ranks_agree_on_a_route_when_only_one_has_a_compiler(results, references):
    assert_same_logits(results["one compiler"]["logits"], references["gemma3"])


def test_ranks_divide_the_weights_and_the_cache(folder, results):
    whole, split = load_model(make_spec(folder / "llama")), results["llama native"]
    assert sum(split["weight_bytes"]) == whole.weight_bytes
    assert split["block_bytes"] == [whole.block_bytes // 3, whole.block_bytes * 2 // 3]


def test_an_idle_follower_sleeps(results):
    assert results["idle"]["cpu_s"][1] < 0.05 * IDLE_S


def test_one_ranks_failure_to_start_reaches_all(results):
    first, second = results["too small for one rank"]["errors"]
    assert first == second
    assert "raise kv_cache_memory" in first
