"""Makes the pipeline of each model, in an ingress replica. Only this code knows where its stages run."""

import asyncio
import contextlib
from dataclasses import dataclass
from functools import partial

import ray
from ray.serve.handle import DeploymentHandle

from stopline.app.graph.settings import Settings
from stopline.app.ingress.pipeline import Pipeline, PostprocessClient, PreprocessClient, Stages
from stopline.app.ingress.remote import RemotePostprocessor, RemotePreprocessor
from stopline.app.ingress.service import FailedModel
from stopline.app.ingress.tenants import Ledger
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import (
    Limits,
    ModelConfig,
    RecoveryConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.postprocess.deployment import make_stage
from stopline.deployments.preprocess.stage import load_stage
from stopline.deployments.serving.calls import RemoteMethod
from stopline.deployments.serving.failed_load import fail_load
from stopline.deployments.serving.replica_counts import ReplicaCounts

_ANSWER_S = 1.0


@dataclass
class Subgraph:
    """What an ingress replica is told of one model. A text stage without a handle runs in the ingress."""

    settings: Settings
    info: ModelInfo
    engine: DeploymentHandle
    preprocessor: DeploymentHandle | None = None
    postprocessor: DeploymentHandle | None = None
    vocabulary: Vocabulary | None = None  # for a postprocessor in the ingress, if the model generates


async def connect(
    model: Subgraph | FailedModel, counts: ReplicaCounts, ledger: Ledger, *, is_alone: bool
) -> Pipeline | FailedModel:
    """Only a server's sole model fails the replica, or one whose files have changed."""
    if isinstance(model, FailedModel):
        return model
    settings = model.settings
    try:
        preprocessor = await _connect_preprocessor(model, counts)
        postprocessor = _connect_postprocessor(model, counts)
    except Exception as error:
        await fail_load(settings.model_names[0], error, is_alone=is_alone, is_shared=True)
        return FailedModel(settings, str(error))
    awake = model.engine if settings.min_replicas else None
    needed = [each for each in (model.preprocessor, model.postprocessor, awake) if each is not None]
    # Beside other models, those that read the model's files may run and yet have failed to load.
    loaders = [each for each in (model.preprocessor, awake) if each is not None and not is_alone]
    probes = [RemoteMethod(each, "is_loaded", counts, _ANSWER_S) for each in loaders]

    async def are_ready() -> bool:
        if not all([await counts.is_running(stage.deployment_name) for stage in needed]):
            return False
        return all([await _has_loaded(probe) for probe in probes])

    get_max_seq_len = RemoteMethod(model.engine, "get_max_seq_len", counts, settings.engine_wait_s)
    return Pipeline(
        settings, model.info, Stages(preprocessor, postprocessor, are_ready, get_max_seq_len), ledger
    )


async def _connect_preprocessor(model: Subgraph, counts: ReplicaCounts) -> PreprocessClient:
    if model.preprocessor is not None:
        wait_s = model.settings.stage_wait_s
        return RemotePreprocessor(partial(RemoteMethod, model.preprocessor, counts=counts, patience_s=wait_s))
    part = model.settings.part
    return await asyncio.to_thread(load_stage, part(ModelConfig), model.info, part(StopConfig), part(Limits))


def _connect_postprocessor(model: Subgraph, counts: ReplicaCounts) -> PostprocessClient:
    settings = model.settings
    if model.postprocessor is not None:
        answer = RemoteMethod(model.postprocessor, "answer", counts, settings.stage_wait_s)
        return RemotePostprocessor(answer, ray.util.get_node_ip_address())
    configs = settings.part(StopConfig), settings.part(RecoveryConfig), settings.part(TracingConfig)
    return make_stage(model.engine, counts, settings.model_names[0], model.vocabulary, *configs)


async def _has_loaded(is_loaded: RemoteMethod) -> bool:
    with contextlib.suppress(asyncio.TimeoutError, ServingError):
        return bool(await asyncio.wait_for(is_loaded(), _ANSWER_S))
    return True  # only one that has loaded can be too busy to answer
