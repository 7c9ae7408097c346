"""Makes the pipeline of each model, in an ingress replica. Only this code knows where its stages run."""

import asyncio
from dataclasses import dataclass

from ray.serve.handle import DeploymentHandle

from stopline.app.graph.settings import Settings
from stopline.app.ingress.pipeline import Pipeline, PostprocessClient, PreprocessClient, Stages
from stopline.app.ingress.remote import RemotePostprocessor, RemotePreprocessor
from stopline.app.ingress.service import FailedModel
from stopline.app.ingress.tenants import Ledger
from stopline.deployments.channel import Pool
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import (
    Limits,
    ModelConfig,
    RecoveryConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.messages.methods import GET_MAX_SEQ_LEN
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.postprocess.deployment import make_stage
from stopline.deployments.preprocess.stage import load_stage
from stopline.deployments.serving.discovery import open_pool
from stopline.deployments.serving.failed_load import fail_load


@dataclass
class Subgraph:
    """What an ingress replica is told of one model. A text stage without a handle runs in the ingress."""

    settings: Settings
    info: ModelInfo
    engine: DeploymentHandle
    preprocessor: DeploymentHandle | None = None
    postprocessor: DeploymentHandle | None = None
    vocabulary: Vocabulary | None = None  # for a postprocessor in the ingress, if the model generates


async def connect(model: Subgraph, groups: Pool, ledger: Ledger, *, is_alone: bool) -> Pipeline | FailedModel:
    """Only a server's sole model fails the replica, or one whose files have changed."""
    settings, part = model.settings, model.settings.part
    needed = [groups] if settings.min_replicas else []

    def reach(stage: DeploymentHandle) -> Pool:
        needed.append(open_pool(stage, settings.stage_wait_s))
        return needed[-1]

    preprocessor: PreprocessClient
    postprocessor: PostprocessClient
    try:
        if model.preprocessor is not None:
            preprocessor = RemotePreprocessor(reach(model.preprocessor))
        else:
            limits = part(StopConfig), part(Limits)
            preprocessor = await asyncio.to_thread(load_stage, part(ModelConfig), model.info, *limits)
        if model.postprocessor is not None:
            postprocessor = RemotePostprocessor(reach(model.postprocessor))
        else:
            configs = part(StopConfig), part(RecoveryConfig), part(TracingConfig)
            postprocessor = make_stage(groups, settings.model_names[0], model.vocabulary, *configs)
    except Exception as error:
        await fail_load(settings.model_names[0], error, is_alone=is_alone, is_shared=True)
        return FailedModel(settings, str(error))

    async def are_ready() -> bool:
        return all(pool.peers for pool in needed)

    async def get_max_seq_len() -> int | None:
        return await (await groups.pick()).call(GET_MAX_SEQ_LEN)

    stages = Stages(preprocessor, postprocessor, are_ready, get_max_seq_len)
    return Pipeline(settings, model.info, stages, ledger)
