"""Makes the pipeline of each model, in an ingress replica. Only this code knows where its stages run."""

import asyncio
import secrets
from dataclasses import dataclass, field

from ray.serve.handle import DeploymentHandle

from stopline.app.control.effects import live_values
from stopline.app.graph.settings import Part, Settings
from stopline.app.ingress.control import ModelControl
from stopline.app.ingress.request.pipeline import Pipeline, PostprocessClient, PreprocessClient, Stages
from stopline.app.ingress.request.remote import RemotePostprocessor, RemotePreprocessor
from stopline.app.ingress.service import FailedModel
from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.deployments.channel import Pool
from stopline.deployments.fleet.tables.register import SharedState
from stopline.deployments.fleet.traces.recording import TraceRecorder
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import (
    Config,
    Limits,
    ModelConfig,
    RecoveryConfig,
    RoutingConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.messages.control import DesiredState
from stopline.deployments.messages.methods import GET_MAX_SEQ_LEN
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.postprocess.deployment import make_stage
from stopline.deployments.preprocess.stage import load_stage
from stopline.deployments.serving.coordinator import call_coordinator
from stopline.deployments.serving.discovery import close_pool, open_pool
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
    trace_key: bytes = field(default_factory=secrets.token_bytes, repr=False)  # the same in every replica
    prefill: DeploymentHandle | None = None  # its groups are listed among the engine's

    @property
    def handles(self) -> list[DeploymentHandle]:
        return [each for each in vars(self).values() if isinstance(each, DeploymentHandle)]


class SubgraphClient:
    """An ingress replica's way to one subgraph. `connect` makes it."""

    pipeline: Pipeline

    def __init__(self, model: Subgraph) -> None:
        self.model = model
        self.groups = open_pool(model.engine, model.settings.engine_wait_s)
        shared = SharedState(
            model.settings.model_names[0], DesiredState.initial(model.info), call_coordinator
        )
        self.control = ModelControl(model.settings, self.groups, shared)
        self.text_stages: list[Pool] = []  # those in other processes
        self._configs: list[Config] = []

    def reconfigure(self, settings: Settings) -> None:
        """Takes up the live ones."""
        self.pipeline.settings = settings
        for config in self._configs:
            config.change_in_place(live_values(settings))
        self.groups.patience_s = settings.engine_wait_s
        for pool in self.text_stages:
            pool.patience_s = settings.stage_wait_s

    def close(self) -> None:
        for pool in (self.groups, *self.text_stages):
            close_pool(pool)
        self._closing = asyncio.create_task(self.control.close())

    async def open_stages(self) -> Stages:
        model, part = self.model, self._follow
        preprocessor: PreprocessClient
        postprocessor: PostprocessClient
        if model.preprocessor is not None:
            preprocessor = RemotePreprocessor(self._reach(model.preprocessor))
        else:
            limits = part(StopConfig), part(Limits)
            preprocessor = await asyncio.to_thread(load_stage, part(ModelConfig), model.info, *limits)
        if model.postprocessor is not None:
            postprocessor = RemotePostprocessor(self._reach(model.postprocessor))
        else:
            configs = part(StopConfig), part(RecoveryConfig), part(TracingConfig), part(RoutingConfig)
            postprocessor = make_stage(
                self.groups, model.settings.model_names[0], model.vocabulary, *configs, model.prefill
            )
        return Stages(preprocessor, postprocessor, self._are_ready, self._get_max_seq_len)

    def _follow(self, kind: type[Part]) -> Part:
        self._configs.append(config := self.model.settings.part(kind))
        return config

    def _reach(self, stage: DeploymentHandle) -> Pool:
        self.text_stages.append(open_pool(stage, self.model.settings.stage_wait_s))
        return self.text_stages[-1]

    async def _are_ready(self) -> bool:
        has_groups = bool(self.groups.peers) or not self.pipeline.settings.min_replicas
        return has_groups and all(pool.peers for pool in self.text_stages)

    async def _get_max_seq_len(self) -> int | None:
        return await (await self.groups.pick()).call(GET_MAX_SEQ_LEN)


async def connect(
    model: Subgraph, ledger: Ledger, *, is_alone: bool, is_starting: bool
) -> SubgraphClient | FailedModel:
    """Only a replica that `is_starting` fails: for a sole model, or one whose files have changed."""
    connection = SubgraphClient(model)
    try:
        stages, recorder = await connection.open_stages(), _open_recorder(model)
    except Exception as error:
        connection.close()
        if is_starting:
            await fail_load(model.settings.model_names[0], error, is_alone=is_alone, is_shared=True)
        return FailedModel(model.settings, str(error))
    connection.pipeline = Pipeline(model.settings, model.info, stages, ledger, recorder)
    return connection


def _open_recorder(model: Subgraph) -> TraceRecorder | None:
    if (path := model.settings.trace_file) is None or model.info.task != "generate":
        return None
    return TraceRecorder(path, model.settings.model_names[0], model.trace_key)
