"""The postprocessor on Serve."""

import gc

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from stopline.deployments.messages.config import RecoveryConfig, StopConfig, TracingConfig
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.observability.tracing import make_tracer, send_last_spans, traced
from stopline.deployments.postprocess.planner import Planner
from stopline.deployments.postprocess.pooling import PoolingOutputs
from stopline.deployments.postprocess.server import PostprocessServer
from stopline.deployments.postprocess.stage import PostprocessStage
from stopline.deployments.serving.calls import RemoteMethod
from stopline.deployments.serving.meter import ServeMeter, send_last_report
from stopline.deployments.serving.replica_counts import ReplicaCounts


def make_stage(
    engine: DeploymentHandle,
    counts: ReplicaCounts,
    model_name: str,
    vocabulary: Vocabulary | None,
    stops: StopConfig,
    recovery: RecoveryConfig,
    tracing: TracingConfig,
) -> PostprocessStage:
    """In any Serve replica, on the loop that will serve the calls. An embedder has no `vocabulary`."""
    plan = PoolingOutputs if vocabulary is None else Planner(vocabulary, stops).plan
    generate = RemoteMethod(engine, "generate", counts, recovery.engine_wait_s)
    call_engine = traced(make_tracer(tracing, model_name), "engine", generate)
    return PostprocessStage(
        plan, call_engine, recovery, ServeMeter(model_name), ray.util.get_node_ip_address()
    )


@serve.deployment
class Postprocessor(PostprocessServer):
    # Serve runs an async constructor on the loop that will serve the calls, which the inbox needs.
    async def __init__(  # type: ignore[misc]
        self,
        engine: DeploymentHandle,
        model_name: str,
        vocabulary: Vocabulary,
        stops: StopConfig,
        recovery: RecoveryConfig,
        tracing: TracingConfig,
    ) -> None:
        self._tracing = tracing
        super().__init__(
            make_stage(engine, ReplicaCounts(), model_name, vocabulary, stops, recovery, tracing)
        )
        gc.freeze()  # or each full collection would stop every stream to walk all that was imported

    async def __del__(self) -> None:
        await send_last_spans(self._tracing)
        await send_last_report()
