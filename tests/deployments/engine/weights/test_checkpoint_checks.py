"""What a checkpoint is refused for before any group stops, and what the ranks are shown of it."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from stopline.deployments.engine.weights.checkpoint import check_unchanged, inspect_checkpoint
from stopline.deployments.engine.weights.configs import check_same_model
from stopline.deployments.engine.weights.overlay import Overlays
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from tests.support.checkpoints import edit_tensors, retrain

INFO = ModelInfo(identity="", max_seq_len=8, vocab_size=8, eos_token_ids=())
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def folder(babbler, tmp_path):
    return retrain(babbler, tmp_path / "root/step", 1)


@pytest.fixture
def inspect(babbler, tmp_path):
    roots = [str(tmp_path / "absent"), str(tmp_path / "root")]
    return lambda path: inspect_checkpoint(str(path), None, roots, ModelConfig(model=str(babbler)), INFO)


def shard_as(name):
    def spoil(folder):
        (folder / WEIGHTS).rename(folder / "part.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": {"a": "part.safetensors", "b": name}}))

    return spoil


def put(value, dtype):
    def edit(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(dtype)
        tensors["lm_head.weight"][-1, -1] = value

    return lambda folder: edit_tensors(folder, edit)


def link_outside(folder):
    (folder / WEIGHTS).symlink_to((folder / WEIGHTS).rename(folder.parents[1] / WEIGHTS))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"), "in safetensors"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "cannot read"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b""), "cannot read"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read"),
        (lambda folder: (folder / "config.json").write_text('{"hidden_size": 8}'), "hidden_size=8"),
        (link_outside, "leads out of weights_root"),
        (shard_as("../../other.safetensors"), "leads out of weights_root"),
        (shard_as("pytorch_model.bin"), "must name safetensors"),
        (shard_as(["a"]), "must name safetensors"),
        (shard_as("late.safetensors"), "has no late.safetensors"),
        (put(math.nan, torch.bfloat16), "lm_head.weight .* not finite"),
        (put(-math.inf, torch.float16), "not finite"),
        (put(math.inf, torch.float32), "not finite"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_its_cause(folder, inspect, spoil, words):
    spoil(folder)
    with pytest.raises(StartupError, match=words):
        inspect(folder)


def test_only_folders_under_a_root_are_found(folder, inspect, tmp_path):
    outside = shutil.copytree(folder, tmp_path / "root-2")
    (folder.parent / "link").symlink_to(outside)
    for path in (outside, "../root-2", "link", "absent", "x" * 4000, "org/hub-model"):
        with pytest.raises(StartupError, match="is not a folder under weights_root"):
            inspect(path)
    (folder.parent / "latest").symlink_to(folder)
    assert inspect("step") == inspect(folder) == inspect("latest/")


def test_the_ranks_see_only_its_safetensors_and_a_change_to_them_shows(babbler, folder, inspect, tmp_path):
    shard_as("part.safetensors")(folder)
    (folder / "config.json").write_text('{"auto_map": {"AutoConfig": "code.Config"}}')
    (folder / "code.py").touch()
    weights, overlays = inspect(folder), Overlays(ModelConfig(model=str(babbler)), tmp_path / "overlays")
    overlays.lay_out([weights])
    links = list(Path(overlays.configure(weights).model).iterdir())
    assert {each.name for each in links if each.resolve().parent != babbler} == {INDEX, "part.safetensors"}
    assert "config.json" in {each.name for each in links}
    check_unchanged(weights)
    shutil.copy(babbler / WEIGHTS, folder / "part.safetensors")
    with pytest.raises(StartupError, match="has changed"):
        check_unchanged(weights)
    overlays.lay_out([])
    assert not overlays.root.exists()


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ({"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}, "dtype": "float32"}, None),
        ({"use_cache": False, "pad_token_id": 2, "attention_dropout": 0.1, "head_dim": 64}, None),
        ({"rope_parameters": {"rope_theta": 5e5}}, "rope_theta"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method"),
    ],
)
def test_a_config_may_differ_only_in_how_it_is_written(tmp_path, saved, problem):
    served = {
        "rope_theta": 10000,
        "rope_scaling": None,
        "use_cache": True,
        "pad_token_id": 0,
        "dtype": "float16",
    }
    for name, config in {"served": served, "saved": saved}.items():
        (tmp_path / name).write_text(json.dumps(config))
    if problem:
        with pytest.raises(StartupError, match=problem):
            check_same_model(tmp_path / "served", tmp_path / "saved")
    else:
        assert check_same_model(tmp_path / "served", tmp_path / "saved") is None
