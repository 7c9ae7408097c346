"""The postprocessor on Serve."""

from ray import serve
from ray.serve.handle import DeploymentHandle

from stopline.deployments.channel import Pool
from stopline.deployments.messages.config import RecoveryConfig, RoutingConfig, StopConfig, TracingConfig
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.observability.tracing import make_tracer, send_last_spans
from stopline.deployments.postprocess.answers.planner import Planner
from stopline.deployments.postprocess.answers.pooling import PoolingOutputs
from stopline.deployments.postprocess.groups.engines import Engines
from stopline.deployments.postprocess.stage import PostprocessStage
from stopline.deployments.serving.discovery import Waker, open_pool
from stopline.deployments.serving.following import follow_settings
from stopline.deployments.serving.meter import ServeMeter, send_last_report
from stopline.deployments.serving.stage import StageReplica


def make_stage(
    groups: Pool,
    model_name: str,
    vocabulary: Vocabulary | None,
    stops: StopConfig,
    recovery: RecoveryConfig,
    tracing: TracingConfig,
    routing: RoutingConfig,
    prefill: DeploymentHandle | None,
) -> PostprocessStage:
    """In any Serve replica. An embedder has no `vocabulary`."""
    plan = PoolingOutputs if vocabulary is None else Planner(vocabulary, stops).plan
    engines = Engines(groups, routing, make_tracer(tracing, model_name), Waker(prefill) if prefill else None)
    return PostprocessStage(plan, engines, recovery, ServeMeter(model_name))


@serve.deployment
class Postprocessor(StageReplica):
    async def __init__(  # type: ignore[misc]
        self,
        engine: DeploymentHandle,
        model_name: str,
        vocabulary: Vocabulary,
        stops: StopConfig,
        recovery: RecoveryConfig,
        tracing: TracingConfig,
        routing: RoutingConfig,
        prefill: DeploymentHandle | None,
        build: str,
    ) -> None:
        self._tracing = tracing
        super().__init__()
        groups = open_pool(engine, recovery.engine_wait_s)
        self._following = await follow_settings(
            build, recovery, routing, on_change=lambda: setattr(groups, "patience_s", recovery.engine_wait_s)
        )
        stage = make_stage(groups, model_name, vocabulary, stops, recovery, tracing, routing, prefill)
        await self.listen(stage.handlers())

    async def __del__(self) -> None:
        await self.drain()
        await send_last_spans(self._tracing)
        await send_last_report()
