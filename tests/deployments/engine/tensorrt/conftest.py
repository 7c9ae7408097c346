import json
import tempfile

import pytest

from stopline.deployments.engine.tensorrt.config import TensorRTConfig, TensorRTSpec
from stopline.deployments.messages.config import ModelConfig
from tests.support import tensorrt_double
from tests.support.reciter import PIECES
from tests.support.sequences import Driver
from tests.support.tensorrt_host import OLDEST, Executor, Host, gpu, library


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(version)` makes the double the TensorRT-LLM that child processes find."""

    def install(version):
        for name, value in tensorrt_double.install(tmp_path / "a folder with spaces", version).items():
            monkeypatch.setenv(name, value)

    return install


@pytest.fixture
def fault(tmp_path, monkeypatch):
    monkeypatch.setenv(tensorrt_double.FAULT_VARIABLE, str(tmp_path / "fault"))
    return (tmp_path / "fault").write_text


@pytest.fixture
def prebuilt(tmp_path, reciter):
    config = {
        "pretrained_config": {},
        "build_config": {"max_seq_len": 512},
        "double_checkpoint": str(reciter),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that the library runs."""
    sizes, run = [], Executor._run
    monkeypatch.setattr(Executor, "_run", lambda *call: sizes.append(len(call[1])) or run(*call))
    return sizes


@pytest.fixture
async def start(reciter, monkeypatch):
    drivers = []
    ours = "stopline.deployments.engine.tensorrt"
    monkeypatch.setattr(f"{ours}.llm.client._count_gpu_bytes", lambda: gpu.GPU_BYTES)
    monkeypatch.setattr(f"{ours}.llm.warm_up._MAX_DISCARDED", 8)  # for speed

    def start(version=OLDEST, model=reciter, max_seq_len=512, role="mixed", **settings):
        monkeypatch.setattr(library, "__version__", version)
        spec = TensorRTSpec(
            model=ModelConfig(model=str(model)),
            engine=TensorRTConfig(**{"shutdown_timeout_s": 0.2, **settings}),
            max_seq_len=max_seq_len,
            vocab_size=len(PIECES),
            role=role,
            link_path=f"{tempfile.mkdtemp(dir=folder)}/link",
        )
        driver = Driver()
        driver.engine = Host(spec, driver)
        drivers.append(driver)
        return driver

    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        yield start
        for driver in drivers:
            driver.engine.close()
