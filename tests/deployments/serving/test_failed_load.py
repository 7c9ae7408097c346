import shutil
from unittest import mock

import pytest

from stopline.app.graph.preflight import settle
from stopline.app.graph.settings import Settings
from stopline.deployments.messages import Failure
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.pin import FilesChangedError
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess.deployment import Preprocessor
from stopline.deployments.serving import failed_load


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """What Serve's controller says: at first, that no replica is running."""
    counts = mock.create_autospec(failed_load.ReplicaCounts, instance=True)
    counts.is_running.return_value, counts.is_deploying = False, True
    for name, value in {"ReplicaCounts": lambda: counts, "serve": mock.Mock(), "_PAUSE_S": 0}.items():
        monkeypatch.setattr(failed_load, name, value)
    monkeypatch.setattr("gc.freeze", lambda: None)
    return counts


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

    monkeypatch.setattr(failed_load, "RETRY_S", -1)
    with pytest.raises(RuntimeError, match="gone"):
        await (await start(tmp_path / "gone", info, is_alone=False)).check_health()


async def test_a_replica_with_other_files_takes_no_calls_from_those_that_serve(reciter, tmp_path, counts):
    folder = shutil.copytree(reciter, tmp_path / "model")
    info = settle(Settings.parse({"model": str(folder)}), has_gpus=False).info
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    counts.is_running.return_value = True
    with pytest.raises(FilesChangedError, match=r"chat_template\.jinja"):
        await start(folder, info, is_alone=False)
    counts.is_running.return_value = False
    assert "chat_template.jinja" in (await (await start(folder, info, False)).detokenize([1], True)).message


async def test_once_deployed_no_replica_that_failed_to_load_joins_others(reciter, tmp_path, counts):
    info = inspect_model(ModelConfig(model=str(reciter)))
    counts.is_running.return_value = True
    assert not await (await start(tmp_path / "gone", info, is_alone=False)).is_loaded()
    counts.is_deploying = False
    with pytest.raises(StartupError, match="gone"):
        await start(tmp_path / "gone", info, is_alone=False)
