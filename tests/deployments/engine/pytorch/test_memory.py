import pytest
import torch

from stopline.deployments.engine.pytorch.cache import planning
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.pytorch.runtime import memory
from stopline.deployments.messages.errors import StartupError

KIB, MIB, GIB = 2**10, 2**20, 2**30


def count_blocks(max_seq_len, free=64 * GIB, device="cpu", **settings):
    engine = PyTorchConfig(device=device, **settings)
    step_bytes = planning.estimate_step_bytes(engine, max_seq_len, 120 * KIB)
    return planning.plan_cache(
        engine, max_seq_len, planning.CacheCost({None: MIB}), step_bytes, free
    ).num_blocks


@pytest.mark.parametrize(
    ("settings", "num_blocks"),
    [
        ({"max_seq_len": 8192}, 2048),
        ({"max_seq_len": 8192, "kv_cache_memory": "600MiB"}, 600),
        ({"max_seq_len": 8192, "free": 1000 * MIB}, 800),
        ({"max_seq_len": 8192, "free": 40_000 * MIB, "device": "cuda"}, 36_000),
        ({"max_seq_len": 8192, "free": 7 * GIB, "device": "cuda"}, 5 * 1024),  # a step takes 2 GiB
        ({"max_seq_len": 8192, "free": 7 * GIB, "device": "cuda", "max_batch_tokens": 4096}, 5632),
        ({"max_seq_len": 131072}, 8192),
        ({"max_seq_len": 17, "max_batch_size": 3}, 12),
        ({"max_seq_len": 17, "max_batch_size": 3, "prefix_caching": False, "kv_cache_memory": "1TiB"}, 6),
    ],
)
def test_size_of_the_cache(settings, num_blocks):
    assert count_blocks(**settings) == num_blocks


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"kv_cache_memory": "100MiB"}, "raise kv_cache_memory, or set max_seq_len=1600 or less"),
        ({"kv_cache_memory": 1000}, r"raise kv_cache_memory\.$"),
        ({"free": 500 * MIB}, "free some memory, or set max_seq_len=6400 or less"),
        ({"free": 4 * GIB, "device": "cuda", "kv_cache_fraction": 0.1}, "raise kv_cache_fraction"),
        ({"free": 2 * GIB + 100 * MIB, "device": "cuda"}, "lower max_batch_tokens, or set max_seq_len=1600"),
        ({"free": 500 * MIB, "device": "cuda"}, r"has 0.0 MiB: lower max_batch_tokens\.$"),
        ({"free": GIB, "kv_cache_memory": "2GiB"}, "the weights leave a rank only 1.0 GiB"),
    ],
)
def test_a_cache_that_cannot_be(settings, advice):
    with pytest.raises(StartupError, match=advice):
        count_blocks(8192, **settings)


def test_a_containers_limit_is_shared_by_its_ranks(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.free_bytes(torch.device("cpu"), 2) == 300


def test_layers_with_a_window_need_room_for_no_more():
    needs = planning.CacheCost({None: MIB, 1024: 5 * MIB})
    tight = planning.plan_cache(
        PyTorchConfig(device="cpu", kv_cache_memory=8597 * MIB), 131072, needs, 0, 64 * GIB
    )
    assert (tight.num_blocks, tight.window_blocks) == (8192, {1024: 64 + 1 + 16})  # a window, and one step
    engine = PyTorchConfig(device="cpu", kv_cache_memory="20GiB", max_batch_size=4)
    ample = planning.plan_cache(engine, 131072, needs, 0, 64 * GIB)
    assert ample.window_blocks == {1024: 2 * 4 * 65 + 16}
    assert needs.measure(ample) == 20 * GIB


def test_a_long_context_leaves_state_slots_for_a_batch():
    needs = planning.CacheCost({None: MIB}, state_bytes=20 * MIB)
    capacity = planning.plan_cache(PyTorchConfig(device="cpu"), 131072, needs, 0, 64 * GIB)
    assert (capacity.num_blocks, capacity.num_states) == (8192, 128)
