"""Everything that can be checked before a replica starts. `serve run` exits with 0 if one fails later."""

import ray

from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import CheckedModel, FailedModel
from stopline.deployments.config import ModelConfig, StopConfig
from stopline.deployments.engine import mpirun
from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.selection import check_gpus, count_local_gpus, select_engine
from stopline.deployments.errors import StartupError
from stopline.deployments.model.info import inspect_model
from stopline.deployments.stop.registry import check_config


def preflight(settings: Settings) -> list[CheckedModel | FailedModel]:
    """Raises `StartupError` if no model can be served."""
    num_gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else count_local_gpus()
    models: list[CheckedModel | FailedModel] = []
    num_free = num_gpus
    for entry in settings.entries():
        try:
            entry = select_engine(entry, has_gpus=num_gpus > 0 or entry.wait_for_gpus)
            models.append(_check(entry, num_free if entry.min_replicas else num_gpus))
        except StartupError as error:
            if not settings.models:
                raise
            models.append(FailedModel(entry, str(error)))
        else:
            num_free = max(0, num_free - entry.min_replicas * entry.num_ranks * (entry.device == "cuda"))
    failures = [
        f"{each.settings.model_names[0]}: {each.reason}" for each in models if isinstance(each, FailedModel)
    ]
    if len(failures) == len(models):
        raise StartupError("; ".join(failures))
    return models


def _check(settings: Settings, num_gpus: int) -> CheckedModel:
    check_config(settings.part(StopConfig))
    engine = settings.backend_part()
    info = inspect_model(settings.part(ModelConfig))
    settings = settings.model_copy(update={"revision": info.revision})
    if not settings.wait_for_gpus:
        get_launcher(engine.engine).check(settings.part(ModelConfig), engine, info)
        check_gpus(engine, num_gpus)
        mpirun.find_mpirun(mpirun.rank_python(engine))
    return CheckedModel(settings, info)
