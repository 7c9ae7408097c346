"""Everything that can be checked before a replica starts. `serve run` exits with 0 if one fails later."""

import logging

import ray

from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import CheckedModel, FailedModel
from stopline.deployments.config import ModelConfig, StopConfig
from stopline.deployments.engine import mpirun
from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.selection import check_gpus, count_local_gpus, select_engine, select_pooling
from stopline.deployments.errors import StartupError, one_line
from stopline.deployments.model.adapters.catalog import check_adapters
from stopline.deployments.model.files import locate
from stopline.deployments.model.info import inspect_model
from stopline.deployments.model.pooler import inspect_pooler
from stopline.deployments.model.recipe import read_task
from stopline.deployments.stop.registry import check_config

logger = logging.getLogger("ray.serve")


def preflight(settings: Settings) -> list[CheckedModel | FailedModel]:
    """Raises `StartupError` if no model can be served."""
    num_gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else count_local_gpus()
    models: list[CheckedModel | FailedModel] = []
    num_free = num_gpus
    for entry in settings.entries():
        try:
            has_gpus = num_gpus > 0 or entry.wait_for_gpus
            models.append(_check(entry, has_gpus, num_free if entry.min_replicas else num_gpus))
        except Exception as error:  # odd files can break a library in any way
            if not settings.models:
                raise
            if not isinstance(error, StartupError):
                logger.exception("Could not read %s.", entry.model)
                error = StartupError(f"{type(error).__name__}: {one_line(error)}")
            models.append(FailedModel(entry, str(error)))
        else:
            own = models[-1].settings
            num_free = max(0, num_free - own.min_replicas * own.num_ranks * (own.device == "cuda"))
    failures = [
        f"{each.settings.model_names[0]}: {each.reason}" for each in models if isinstance(each, FailedModel)
    ]
    if len(failures) == len(models):
        raise StartupError("; ".join(failures))
    return models


def settle(asked: Settings, has_gpus: bool) -> CheckedModel:
    """Reads the model's files, and chooses its engine, device and revision. Raises `StartupError`."""
    settings, model = select_engine(asked, has_gpus), asked.part(ModelConfig)
    folder = locate(model, weights=False)
    if (task := read_task(model, folder)) == "generate":
        info, adapters = inspect_model(model), check_adapters(settings)
    elif settings.lora_adapters:
        raise StartupError("lora_adapters is not a setting of an embedder or a reranker: remove it")
    else:
        if settings.lora_root:  # it may be a default that is meant for other entries
            logger.warning("lora_root does not apply to %s, which does not generate.", settings.model)
        adapters = {"lora_root": None}
        settings, info = select_pooling(settings, asked.engine, task), inspect_pooler(model, folder, task)
    return CheckedModel(settings.model_copy(update={"revision": info.revision, **adapters}), info)


def _check(asked: Settings, has_gpus: bool, num_gpus: int) -> CheckedModel:
    check_config(asked.part(StopConfig))
    settings, info = settle(asked, has_gpus)
    engine = settings.backend_part()
    if not settings.wait_for_gpus:
        get_launcher(engine.engine).check(settings.part(ModelConfig), engine, info)
        check_gpus(engine, num_gpus)
        mpirun.find_mpirun(mpirun.rank_python(engine))
    return CheckedModel(settings, info)
