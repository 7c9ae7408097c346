"""Everything that can be checked before a replica starts. `serve run` exits with 0 if one fails later."""

import ray

from stopline.app.graph.settings import Settings
from stopline.deployments.config import ModelConfig, StopConfig
from stopline.deployments.engine import mpirun
from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.selection import check_gpus, count_local_gpus, select_engine
from stopline.deployments.messages import ModelInfo
from stopline.deployments.model.info import inspect_model
from stopline.deployments.stop.registry import check_config


def preflight(settings: Settings) -> tuple[Settings, ModelInfo]:
    """Returns the settings with the engine, device and revision settled. Raises `StartupError`."""
    check_config(settings.part(StopConfig))
    num_gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else count_local_gpus()
    settings = select_engine(settings, has_gpus=num_gpus > 0 or settings.wait_for_gpus)
    engine = settings.backend_part()
    info = inspect_model(settings.part(ModelConfig))
    settings = settings.model_copy(update={"revision": info.revision})
    if not settings.wait_for_gpus:
        get_launcher(engine.engine).check(settings.part(ModelConfig), engine, info)
        check_gpus(engine, num_gpus)
        mpirun.find_mpirun(mpirun.rank_python(engine))
    return settings, info
