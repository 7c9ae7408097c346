import pytest

from stopline.deployments.engine import selection
from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.messages.errors import StartupError


@pytest.mark.parametrize(
    ("asked", "has_gpus", "has_tensorrt", "chosen"),
    [
        ({}, False, True, ("pytorch", "cpu")),
        ({}, True, False, ("pytorch", "cuda")),
        ({}, True, True, ("tensorrt", "cuda")),
        ({"device": "cpu"}, True, True, ("pytorch", "cpu")),
        ({"engine": "pytorch"}, True, True, ("pytorch", "cuda")),
        ({"engine": "tensorrt"}, False, False, ("tensorrt", "cuda")),
    ],
)
def test_auto_takes_tensorrt_where_it_and_a_gpu_are(monkeypatch, asked, has_gpus, has_tensorrt, chosen):
    monkeypatch.setattr(selection.tensorrt, "is_available", lambda _: has_tensorrt)
    engine = selection.select_engine(TensorRTConfig(**asked), has_gpus)
    assert (engine.engine, engine.device) == chosen
    assert engine.max_batch_size == {"cpu": 64, "cuda": 256}[engine.device]
    assert selection.select_engine(TensorRTConfig(**asked, max_batch_size=64), has_gpus).max_batch_size == 64


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"tensor_parallel_size": 4, "ranks_per_node": 3}, "must divide"),
        ({"engine": "tensorrt", "device": "cpu"}, "use engine=pytorch"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(asked, message):
    with pytest.raises(StartupError, match=message):
        selection.select_engine(TensorRTConfig(**asked), has_gpus=True)


@pytest.mark.parametrize(
    ("num_gpus", "remedy"), [(0, "use engine=pytorch"), (3, "lower tensor_parallel_size")]
)
def test_missing_gpus_come_with_a_remedy(num_gpus, remedy):
    engine = TensorRTConfig(
        engine="tensorrt", device="cuda", tensor_parallel_size=2, pipeline_parallel_size=2
    )
    with pytest.raises(StartupError, match=f"needs 4 NVIDIA GPU.* found {num_gpus}: {remedy}"):
        selection.check_gpus(engine, num_gpus)


@pytest.mark.parametrize(("visible", "count"), [(None, 2), ("1", 1), ("", 0), ("-1", 0), ("0,1,2", 2)])
def test_gpus_are_counted_as_cuda_would_show_them(tmp_path, monkeypatch, visible, count):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: H100'; echo '  MIG 1g.10gb Device 0'; echo 'GPU 1: H100'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert selection.count_local_gpus() == count
