"""Adapters' names and files, with no model."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from stopline.app.graph.settings import Settings
from stopline.deployments.engine.lora import config, files
from stopline.deployments.engine.lora.catalog import Catalog, check_adapters
from stopline.deployments.engine.lora.files import CONFIG, WEIGHTS, read_files
from stopline.deployments.engine.lora.layout import read_layout
from stopline.deployments.messages.config import LoraConfig
from stopline.deployments.messages.errors import RequestError, StartupError
from stopline.deployments.model.files.hub import Snapshot

PATHS = [f"model.layers.{index}.self_attn.{name}" for index in (0, 1) for name in ("q_proj", "v_proj")]


def write(folder, value=1.0, extra=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"base_model.model.{path}.lora_{half}.weight": np.full(shape, value, np.float32)
        for path in PATHS
        for half, shape in (("A", (2, 3)), ("B", (3, 2)))
    }
    save_file(tensors | (extra or {}), folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4, **options}))
    return folder


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def catalog(root):
    return Catalog(LoraConfig(lora_root=str(root), lora_memory=2000))


def test_a_name_stays_inside_the_root(tmp_path, root, catalog):
    outside = write(tmp_path / "root-outside")
    for name in ("a", "team/b", ".hidden", "leaky"):
        write(root / name)
    (root / "latest").symlink_to("team/b")
    (root / "out").symlink_to(outside)
    (root / "up").symlink_to(tmp_path)
    (root / "loop").symlink_to("loop")
    (root / "leaky" / WEIGHTS).unlink()
    (root / "leaky" / WEIGHTS).symlink_to(outside / WEIGHTS)
    assert list(catalog.list_root()) == ["a", "latest", "team/b"]
    for name in (
        *("../root-outside", str(outside), "a/../../root-outside", "out", "up/root-outside", "leaky", "loop"),
        *("", ".", "a/", "a/.", "team", ".hidden", "a\0", "\ud800", "é" * 200, "x/" * 10**5),
    ):
        assert not catalog.is_in_root(name)


async def test_the_digest_follows_the_content(root, catalog):
    first = await catalog.describe(write(root / "a").name)
    assert (await catalog.describe(write(root / "copy").name)).digest == first.digest
    before = (root / "a" / WEIGHTS).stat()
    os.utime(write(root / "a", value=2.0) / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    other_weights = await catalog.describe("a")
    other_alpha = await catalog.describe(write(root / "a", lora_alpha=40).name)
    assert len({first.digest, other_weights.digest, other_alpha.digest}) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias=all"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": "two"}, r"\$.r"),
        ({"rank_pattern": {"v_proj": 5}}, "rank there is 5"),
        ({"alpha_pattern": {"(": 1}}, "pattern"),
        ({"target_modules": "(.|.|..)+(?<!j)"}, "take over"),
        ({"target_modules": ["k_proj"]}, "no lora_A"),
        ({"extra": {"x.lora_magnitude_vector": np.ones(1)}}, "lora_magnitude_vector"),
        ({"extra": {"x.lora_B.bias": np.ones(1)}}, "lora_B.bias"),
        ({"extra": {"x.lora_A.weight": np.ones((2, 3))}}, "only lora_A for x"),
        ({"extra": {"x": np.ones(1, np.int8)}}, "I8"),
        ({"extra": {"x": np.ones(1000)}}, "lora_memory"),
    ],
)
async def test_what_cannot_be_applied_is_refused_by_name(root, catalog, monkeypatch, options, cause):
    monkeypatch.setattr(config, "_MATCHING_S", 0.05 if cause == "take over" else 5)
    with pytest.raises(RequestError, match=f"adapter 'a' cannot be used: .*{cause}"):
        await catalog.describe(write(root / "a", **options).name)


async def test_a_file_that_is_still_being_written_is_refused_until_it_is_whole(root, catalog):
    whole = (write(root / "a") / WEIGHTS).read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        (root / "a" / WEIGHTS).write_bytes(whole[:length])
        with pytest.raises(RequestError, match=WEIGHTS):
            await catalog.describe("a")
    (root / "a" / WEIGHTS).rename(root / "a" / "adapter_model.bin")
    with pytest.raises(RequestError, match="pickle"):
        await catalog.describe("a")
    (root / "a" / WEIGHTS).write_bytes(whole)
    assert (await catalog.describe("a")).num_bytes == len(whole)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"target_modules": ["v_proj"]}, [1, 3]),
        ({"target_modules": r".*\.0\..*"}, [0, 1]),
        ({"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}, [2, 3]),
        ({"exclude_modules": ["0.self_attn.q_proj"]}, [1, 2, 3]),
    ],
)
def test_tensors_that_the_config_does_not_target_are_left_out(root, options, kept):
    assert sorted(read_layout(read_files(write(root, **options), 2000)).pairs) == [PATHS[i] for i in kept]


def test_listed_adapters_are_checked_and_pinned_at_the_start(tmp_path, monkeypatch):
    snapshot = write(tmp_path / "snapshots" / "c0ffee")
    monkeypatch.setattr(files, "open_snapshot", lambda *_: Snapshot(snapshot))
    monkeypatch.chdir(write(tmp_path / "a").parent)
    settings = Settings.parse({"lora_adapters": '{"a": "a", "b": "team/pinned@v2"}'})
    assert check_adapters(settings)["lora_adapters"] == {"a": str(tmp_path / "a"), "b": "team/pinned@c0ffee"}
    write(tmp_path / "a", use_dora=True)
    with pytest.raises(StartupError, match=r"adapter 'a' .* use_dora"):
        check_adapters(settings)
    with pytest.raises(StartupError, match="lora_root 'absent' is not a folder"):
        check_adapters(Settings.parse({"lora_root": "absent"}))
    with pytest.raises(StartupError, match="the name 'base' is taken"):
        Settings.parse({"models": ["base", {"model": "other", "lora_adapters": {"base": "a"}}]})
