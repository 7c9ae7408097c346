"""Makes the service of each model, in an ingress replica."""

import asyncio
import contextlib

from stopline.app.ingress.assembly import assemble
from stopline.app.ingress.context import ContextFitter
from stopline.app.ingress.placement import Subgraph
from stopline.app.ingress.pooling import Dispatcher
from stopline.app.ingress.service import FailedModel, Service
from stopline.app.ingress.tenants import Ledger
from stopline.deployments.messages.config import RecoveryConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.serving.calls import Stub
from stopline.deployments.serving.joining import stay_out_if_changed
from stopline.deployments.serving.meter import ServeMeter
from stopline.deployments.serving.replica_counts import ReplicaCounts
from stopline.deployments.serving.unloaded import log_failed_load

_ANSWER_S = 1.0


async def connect(
    model: Subgraph | FailedModel, census: ReplicaCounts, ledger: Ledger, *, is_alone: bool
) -> Service | FailedModel:
    """Only a server's sole model fails the replica, or one whose files have changed."""
    if isinstance(model, FailedModel):
        return model
    settings = model.settings
    try:
        preprocessor, postprocessor = await model.stages.connect(model, census)
    except Exception as error:
        await stay_out_if_changed(settings.model_names[0], error)
        if is_alone:
            raise
        log_failed_load(settings.model_names[0], error)
        return FailedModel(settings, str(error))
    engine = Stub(model.engine, census, settings.engine_wait_s)
    awake = [model.engine] if settings.min_replicas else []
    needed = [*model.stages.deployments, *awake]
    loaders = [] if is_alone else [Stub(each, census, _ANSWER_S) for each in (*model.stages.loaders, *awake)]

    async def is_ready() -> bool:
        if not all([await census.is_running(stage.deployment_name) for stage in needed]):
            return False
        return all([await _has_loaded(stage) for stage in loaders])

    answerer = postprocessor or Dispatcher(
        engine.pool, settings.part(RecoveryConfig), ServeMeter(settings.model_names[0])
    )
    if settings.engine != "tensorrt" or postprocessor is None:
        return assemble(settings, model.info, preprocessor, answerer, is_ready, ledger)
    fitter = ContextFitter(preprocessor, engine.get_max_seq_len)
    service = assemble(settings, model.info, fitter, answerer, is_ready, ledger)
    return fitter.attach(service, ask_now=bool(awake))


async def _has_loaded(stage: Stub) -> bool:
    with contextlib.suppress(asyncio.TimeoutError, ServingError):
        return bool(await asyncio.wait_for(stage.is_loaded(), _ANSWER_S))
    return True  # only one that has loaded can be too busy to answer
