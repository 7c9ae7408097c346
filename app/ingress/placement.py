"""Where a model's two text stages run. This is the only code that knows.

An embedder or a reranker has no postprocessor.
"""

import asyncio
from dataclasses import dataclass

import ray
from ray.serve.handle import DeploymentHandle

from stopline.app.graph.settings import Settings
from stopline.app.ingress.pipeline import Postprocessor, Preprocessor
from stopline.app.ingress.relay import Relay
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import (
    Limits,
    ModelConfig,
    RecoveryConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.model.files.pin import reading_pinned
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.postprocess.deployment import make_stage
from stopline.deployments.preprocess.stage import PreprocessStage, make_preparer
from stopline.deployments.serving.calls import Stub
from stopline.deployments.serving.replica_counts import ReplicaCounts


@dataclass
class Subgraph:
    """What an ingress replica is told of one model."""

    settings: Settings
    info: ModelInfo
    engine: DeploymentHandle
    stages: "Split | Colocated"


@dataclass
class Split:
    """Each is a deployment that scales by itself."""

    preprocessor: DeploymentHandle
    postprocessor: DeploymentHandle | None

    @property
    def deployments(self) -> list[DeploymentHandle]:
        return [handle for handle in (self.preprocessor, self.postprocessor) if handle is not None]

    @property
    def loaders(self) -> list[DeploymentHandle]:
        """Those that read the model's files, and so may run and yet have failed to load."""
        return [self.preprocessor]

    async def connect(
        self, model: Subgraph, census: ReplicaCounts
    ) -> tuple[Preprocessor, Postprocessor | None]:
        preprocessor = Stub(self.preprocessor, census, model.settings.stage_wait_s)
        if self.postprocessor is None:
            return preprocessor, None
        postprocessor = Stub(self.postprocessor, census, model.settings.stage_wait_s)
        return preprocessor, Relay(postprocessor.answer, ray.util.get_node_ip_address())


@dataclass
class Colocated:
    """Both are objects in each ingress replica."""

    vocabulary: Vocabulary | None  # the postprocessor's

    @property
    def deployments(self) -> list[DeploymentHandle]:
        return []

    loaders = deployments

    async def connect(
        self, model: Subgraph, census: ReplicaCounts
    ) -> tuple[Preprocessor, Postprocessor | None]:
        part = model.settings.part
        stops, name = part(StopConfig), model.settings.model_names[0]
        with reading_pinned(model.info):
            preparer = await asyncio.to_thread(
                make_preparer, part(ModelConfig), model.info, stops, part(Limits)
            )
        if self.vocabulary is None:
            return PreprocessStage(preparer), None
        postprocessor = make_stage(
            model.engine, census, name, self.vocabulary, stops, part(RecoveryConfig), part(TracingConfig)
        )
        return PreprocessStage(preparer), postprocessor
