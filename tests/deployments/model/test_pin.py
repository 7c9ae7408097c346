"""One name serves one set of files."""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.tiny_configs import save_random_model
from stopline.app.graph.preflight import preflight
from stopline.app.graph.settings import Settings
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files import digests, pin
from stopline.deployments.model.files.pin import FilesChangedError, check_files
from tests.support.tiny_models import make_spec

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90868376\n"


@pytest.fixture
def copy(reciter, tmp_path):
    return lambda name: shutil.copytree(reciter, tmp_path / name, copy_function=shutil.copyfile)


def check(*entries, **settings):
    return preflight(Settings.parse({"models": entries, "device": "cpu", **settings}))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


def test_a_copy_matches_and_a_fine_tune_does_not(copy, reciter):
    same, tuned = copy("same"), copy("tuned")
    (same / "trainer_state.json").write_text("{}")
    flip_a_bit(tuned / "model.safetensors")
    first, second, third = (each.info for each in check(str(reciter), str(same), str(tuned)))
    assert first.fingerprint == second.fingerprint != third.fingerprint
    shutil.rmtree(same)
    copy("same")
    check_files(second, weights=True)


@pytest.mark.parametrize(
    ("name", "change", "is_for_engines"),
    [
        ("model/model.safetensors", "differs", True),
        ("model/config.json", "differs", False),
        ("model/config.json", "is missing", False),
        ("model/hf_quant_config.json", "is new", False),
        ("tokenizer/tokenizer.json", "differs", False),
        ("tokenizer/chat_template.json", "is new", False),
        ("draft_model/model.safetensors", "differs", True),
        ("draft_model/config.json", "differs", True),
    ],
)
def test_a_changed_file_is_named(copy, tmp_path, name, change, is_for_engines):
    ((_, info),) = check({setting: str(copy(setting)) for setting in ("model", "tokenizer", "draft_model")})
    {"differs": flip_a_bit, "is missing": Path.unlink, "is new": Path.touch}[change](tmp_path / name)
    with pytest.raises(FilesChangedError, match=f"{info.fingerprint}: {tmp_path / name} {change}"):
        check_files(info, weights=is_for_engines)
    if is_for_engines:
        check_files(info, weights=False)


def test_a_templates_file_is_read_once(reciter, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    (own, info), (_, plain) = check(
        {"model": str(reciter), "chat_template": str(file), "served_model_names": "own"},
        {"model": str(reciter), "served_model_names": "plain"},
    )
    assert own.chat_template == "{{ messages[0].content }}"
    assert info.fingerprint != plain.fingerprint


def test_large_weights_are_sampled_in_every_tensor(copy, monkeypatch):
    monkeypatch.setattr(pin, "_MOST_TO_READ_WHOLE", 2**20)
    tensors = {f"{layer}.{size}": np.zeros(size, "f4") for layer in "abc" for size in (2**20, 16)}
    save_file(tensors, path := (folder := copy("large")) / "model.safetensors")
    ((_, info),) = check(str(folder))
    with path.open("rb") as file:
        assert sum(length for _, length in digests._choose_samples(file, 140 * 10**9)) < 20 * 2**20
    for name, tensor in tensors.items():
        save_file(tensors | {name: tensor + 1e-6}, path)
        with pytest.raises(FilesChangedError):
            check_files(info, weights=True)
    save_file(tensors, path)
    check_files(info, weights=True)


def shard(folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "two.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_git_lfs_pointer_is_named(copy, reciter, name):
    folder = copy("clone")
    if name == "two.safetensors":
        shard(folder)
    (folder / name).write_text(POINTER)
    assert f"{name} is only a git-lfs pointer" in check(str(folder), str(reciter))[0].reason


def test_a_pointer_that_nothing_reads_does_no_harm(copy):
    for name in ("tokenizer.model", "pytorch_model.bin"):
        ((folder := copy(name)) / name).write_text(POINTER)
        assert check(str(folder))[0].info.task == "generate"


def test_incomplete_copies_are_named(copy, reciter):
    cut, sharded, linked = map(copy, "abc")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-1])
    shard(sharded)
    (linked / "added_tokens.json").symlink_to("../../blobs/0")
    models = check(*map(str, (cut, sharded, linked, reciter)))
    for model, cause in zip(models, ("its header says", "no two.safetensors", "cp -rL"), strict=False):
        assert cause in model.reason


def test_weights_that_only_the_gpu_nodes_have_stop_the_start(copy, reciter):
    """Otherwise they would be pinned as absent, and no group could ever join."""
    (bare := copy("bare")).joinpath("model.safetensors").unlink()
    remote = {"engine": "tensorrt", "device": "cuda", "wait_for_gpus": True}
    for entry in (
        {"model": str(bare)},
        {"model": str(reciter), "tensorrt_engine_dir": str(bare / "engines")},
    ):
        with pytest.raises(StartupError, match="builds the graph"):
            preflight(Settings.parse(entry | remote))


def test_a_model_with_a_tied_table_keeps_no_view_of_its_files(tmp_path):
    save_random_model("gpt2", tmp_path, num_hidden_layers=1)
    runner = load_model(make_spec(tmp_path))
    gc.collect()
    assert runner.description and str(tmp_path) not in Path("/proc/self/maps").read_text()
