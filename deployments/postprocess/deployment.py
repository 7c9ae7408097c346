"""The postprocessor on Serve."""

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from stopline.deployments.messages.config import RecoveryConfig, StopConfig, TracingConfig
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.observability.tracing import make_tracer, send_last_spans, with_spans
from stopline.deployments.postprocess.planner import Planner
from stopline.deployments.postprocess.remote import RemotePostprocessor
from stopline.deployments.postprocess.stage import PostprocessStage
from stopline.deployments.serving.calls import Stub
from stopline.deployments.serving.meter import ServeMeter, send_last_report
from stopline.deployments.serving.replica_counts import ReplicaCounts


def make_stage(
    engine: DeploymentHandle,
    census: ReplicaCounts,
    model_name: str,
    vocabulary: Vocabulary,
    stops: StopConfig,
    recovery: RecoveryConfig,
    tracing: TracingConfig,
) -> PostprocessStage:
    """In any Serve replica, on the loop that will serve the calls."""
    stub = Stub(engine, census, recovery.engine_wait_s)
    stub = with_spans(stub, make_tracer(tracing, model_name), generate="engine")
    host = ray.util.get_node_ip_address()
    return PostprocessStage(Planner(vocabulary, stops), stub.generate, recovery, ServeMeter(model_name), host)


@serve.deployment
class Postprocessor(RemotePostprocessor):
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

    async def __del__(self) -> None:
        await send_last_spans(self._tracing)
        await send_last_report()
