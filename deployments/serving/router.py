"""Serve's request router for the engine: by cached prefix, then by load."""

import random
from typing import Any

from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from stopline.deployments.fleet.affinity import Affinity
from stopline.deployments.messages import EngineCall


class PrefixRouter(FIFOMixin, RequestRouter):
    def initialize_state(self, **options: Any) -> None:
        self._max_batch_size: int = options["max_batch_size"]
        self._affinity = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve takes the least loaded replica of the first list in which one has room."""
        any_two = random.sample(candidate_replicas, min(2, len(candidate_replicas)))
        if pending_request is None or not candidate_replicas:
            return [any_two]
        pending_request.routing_context.should_backoff = True  # or Serve would spin while all are full
        if (call := _engine_call(pending_request)) is None:
            return [any_two]
        if call.is_retry:  # not by load: a group that refuses everything has the least
            return [any_two[:1], any_two]
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(r.replica_id) or 0 for name, r in replicas.items()}
        first = call.first
        preferred = self._affinity.choose(first.routing_ids, loads, self._max_batch_size, first.cache_seed)
        return [any_two] if preferred is None else [[replicas[preferred]], any_two]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if (call := _engine_call(pending_request)) is not None:
            self._affinity.remember(call.first.routing_ids, replica_id.unique_id, call.first.cache_seed)


def _engine_call(request: PendingRequest) -> EngineCall | None:
    """The engine's other calls use no cache."""
    return next((each for each in request.args if isinstance(each, EngineCall)), None)
