import pytest

from stopline.deployments.config import Limits, ModelConfig, StopConfig
from stopline.deployments.errors import StartupError
from stopline.deployments.messages import Failure
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess.deployment import Preprocessor
from stopline.deployments.serving import unloaded


async def start(folder, info, is_alone):
    stage = object.__new__(Preprocessor.func_or_class)
    await stage.__init__(ModelConfig(model=str(folder)), info, StopConfig(), Limits(), "small", is_alone)
    return stage


async def test_files_that_a_node_lacks_fail_only_a_sole_model(reciter, tmp_path, monkeypatch):
    info = inspect_model(ModelConfig(model=str(reciter)))
    assert await (await start(reciter, info, is_alone=False)).is_loaded()
    with pytest.raises(StartupError, match="gone"):
        await start(tmp_path / "gone", info, is_alone=True)

    stage = await start(tmp_path / "gone", info, is_alone=False)
    refusal = await stage.detokenize([1], True)
    assert isinstance(refusal, Failure) and "'small' failed to load" in refusal.message
    assert not await stage.is_loaded()
    await stage.check_health()

    monkeypatch.setattr(unloaded, "RETRY_S", -1)
    with pytest.raises(RuntimeError, match="gone"):
        await (await start(tmp_path / "gone", info, is_alone=False)).check_health()
