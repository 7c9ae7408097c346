"""Everything that can be checked before a replica starts. `serve run` exits with 0 if one fails later."""

import ray

from app.settings import Settings
from deployments.config import EngineConfig, ModelConfig, StopConfig
from deployments.engine import mpirun
from deployments.engine.launchers import get_launcher
from deployments.engine.selection import check_gpus, count_local_gpus, select_engine
from deployments.messages import ModelInfo
from deployments.model.info import inspect_model
from deployments.stop.registry import check_config


def preflight(settings: Settings) -> tuple[Settings, ModelInfo]:
    """Returns the settings with the engine, device and revision settled. Raises `StartupError`."""
    check_config(settings.part(StopConfig))
    num_gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else count_local_gpus()
    engine = select_engine(settings.part(EngineConfig), has_gpus=num_gpus > 0 or settings.wait_for_gpus)
    info = inspect_model(settings.part(ModelConfig))
    settled = {"engine": engine.engine, "device": engine.device, "revision": info.revision}
    settings = settings.model_copy(update=settled)
    if not settings.wait_for_gpus:
        get_launcher(engine.engine).check(settings.part(ModelConfig), engine, info)
        check_gpus(engine, num_gpus)
        mpirun.find_mpirun(mpirun.rank_python(engine))
    return settings, info
