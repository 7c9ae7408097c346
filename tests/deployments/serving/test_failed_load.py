import asyncio
import shutil
from types import SimpleNamespace

import pytest

from stopline.app.graph.preflight import settle
from stopline.app.graph.settings import Settings
from stopline.deployments.messages import Failure
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.messages.methods import PREPARE
from stopline.deployments.model.files.pin import FilesChangedError
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess import deployment
from stopline.deployments.serving import failed_load
from stopline.deployments.serving.stage import StageReplica


@pytest.fixture(autouse=True)
def status(monkeypatch):
    """What Serve's controller says: at first, that no replica is running."""
    status = SimpleNamespace(has_others=False, is_deploying=True)
    monkeypatch.setattr(failed_load, "_read_status", lambda: asyncio.sleep(0, tuple(vars(status).values())))
    monkeypatch.setattr(failed_load, "_PAUSE_S", 0)
    monkeypatch.setattr(StageReplica, "__init__", lambda _: None)
    monkeypatch.setattr(deployment, "follow_settings", lambda *_: asyncio.sleep(0))
    return status


async def start(folder, info, is_alone):
    """Its `listing` is the failure that it announces, or else its handlers."""
    stage = object.__new__(
        type("Stage", (deployment.Preprocessor.func_or_class,), {"__del__": lambda _: None})
    )
    stage.listen = stage.refuse = lambda listing: asyncio.sleep(0, setattr(stage, "listing", listing))
    await stage.__init__(ModelConfig(model=str(folder)), info, StopConfig(), Limits(), "small", is_alone, "")
    return stage


async def test_files_that_a_node_lacks_fail_only_a_sole_model(reciter, tmp_path, monkeypatch):
    info = inspect_model(ModelConfig(model=str(reciter)))
    assert PREPARE in (await start(reciter, info, is_alone=False)).listing
    with pytest.raises(StartupError, match="gone"):
        await start(tmp_path / "gone", info, is_alone=True)

    stage = await start(tmp_path / "gone", info, is_alone=False)
    assert "'small' failed to load" in stage.listing.message
    await stage.check_health()

    monkeypatch.setattr(failed_load, "RETRY_S", -1)
    with pytest.raises(RuntimeError, match="gone"):
        await (await start(tmp_path / "gone", info, is_alone=False)).check_health()


async def test_a_replica_with_other_files_takes_no_calls_from_those_that_serve(reciter, tmp_path, status):
    folder = shutil.copytree(reciter, tmp_path / "model")
    info = settle(Settings.parse({"model": str(folder)}), has_gpus=False).info
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    status.has_others = True
    with pytest.raises(FilesChangedError, match=r"chat_template\.jinja"):
        await start(folder, info, is_alone=False)
    status.has_others = False
    assert "chat_template.jinja" in (await start(folder, info, False)).listing.message


async def test_once_deployed_no_replica_that_failed_to_load_joins_others(reciter, tmp_path, status):
    info = inspect_model(ModelConfig(model=str(reciter)))
    status.has_others = True
    assert isinstance((await start(tmp_path / "gone", info, is_alone=False)).listing, Failure)
    status.is_deploying = False
    with pytest.raises(StartupError, match="gone"):
        await start(tmp_path / "gone", info, is_alone=False)
