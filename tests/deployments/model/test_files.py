import fnmatch
import shutil

import pytest
from huggingface_hub import constants

from stopline.deployments.config import ModelConfig
from stopline.deployments.errors import StartupError
from stopline.deployments.model import files
from stopline.deployments.model.files import fingerprint_weights, locate, locate_tokenizer, resolved_revision

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """Stands in for a hub repository that holds its weights three times, and lists what is fetched."""
    index = '{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}'
    names = [
        "config.json",
        "model-1.safetensors",
        "model-2.safetensors",
        "consolidated.safetensors",
        "a.bin",
        "a.py",
    ]
    repository = dict.fromkeys(names, "{}") | {"model.safetensors.index.json": index}
    (snapshot := tmp_path / "c0ffee").mkdir()
    fetched = []

    def download(name, revision, allow_patterns, **_):
        for file, content in repository.items():
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (snapshot / file).write_text(content)
                fetched.append((name, revision, file))
        return str(snapshot)

    monkeypatch.setattr(files, "snapshot_download", download)
    return fetched


def test_fetches_only_the_needed_weights_from_the_same_commit(downloads):
    locate(ModelConfig(model="a/b", revision="v1"), weights=True)
    assert [entry[1:] for entry in downloads] == [
        ("v1", "config.json"),
        ("v1", "model.safetensors.index.json"),
        ("c0ffee", "model-1.safetensors"),
        ("c0ffee", "model-2.safetensors"),
    ]


def test_revision_is_not_applied_to_a_separate_tokenizer(downloads):
    locate_tokenizer(ModelConfig(model="a/b", revision="v1", tokenizer="c/d"))
    assert {entry[:2] for entry in downloads} == {("c/d", None)}


def test_offline_with_the_resolved_commit(monkeypatch):
    config = ModelConfig(model=SMALL_MODEL)
    folder = locate(config, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    pinned = ModelConfig(model=SMALL_MODEL, revision=resolved_revision(config, folder))
    assert len(pinned.revision) == 40
    assert locate(pinned, weights=True) == folder


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("/no/such/folder", "is not a folder"),
        ("not a name", "neither a folder nor a hub id"),
        (__file__, "is not a folder"),
    ],
)
def test_wrong_names(model, message):
    with pytest.raises(StartupError, match=message):
        locate(ModelConfig(model=model), weights=False)


def test_incomplete_folders(tmp_path):
    config = ModelConfig(model=str(tmp_path))
    with pytest.raises(StartupError, match=r"no config\.json"):
        locate(config, weights=False)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StartupError, match="must be safetensors"):
        locate(config, weights=True)


def test_fingerprint_is_equal_for_copies_only(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "model.safetensors").write_bytes(bytes(2**21))
    second = shutil.copytree(first, tmp_path / "second")
    assert fingerprint_weights(first) == fingerprint_weights(second)
    (second / "model.safetensors").write_bytes(bytes(2**20) + b"\1" * 2**20)
    assert fingerprint_weights(first) != fingerprint_weights(second)
