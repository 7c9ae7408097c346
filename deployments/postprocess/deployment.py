"""The postprocessor on Serve."""

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from stopline.deployments.config import RecoveryConfig, StopConfig
from stopline.deployments.model.vocabulary import Vocabulary
from stopline.deployments.postprocess.planner import Planner
from stopline.deployments.postprocess.stage import PostprocessStage
from stopline.deployments.serving.calls import Stub
from stopline.deployments.serving.census import Census
from stopline.deployments.serving.meter import ServeMeter


@serve.deployment
class Postprocessor(PostprocessStage):
    # Serve runs an async constructor on the loop that will serve the calls, which the inbox needs.
    async def __init__(  # type: ignore[misc]
        self, engine: DeploymentHandle, vocabulary: Vocabulary, stops: StopConfig, recovery: RecoveryConfig
    ) -> None:
        planner = Planner(vocabulary, stops)
        host = ray.util.get_node_ip_address()
        stub = Stub(engine, Census(), recovery.engine_wait_s)
        super().__init__(planner, stub.generate, recovery, ServeMeter(), host)
