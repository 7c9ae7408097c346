"""The group's one rank."""

import sys
import time

from stopline.deployments.engine.mpi import worker
from stopline.deployments.engine.simulated.backend import SimulatedBackend
from stopline.deployments.engine.simulated.config import SimulatedSpec


def load(spec: SimulatedSpec) -> SimulatedBackend:
    ready_at = time.monotonic() + spec.engine.profile.startup_s
    if not spec.model.trust_remote_code:  # a tokenizer's own code may need torch
        # transformers imports torch if it finds it, which costs each group seconds and hundreds of MiB.
        sys.modules["torch"] = None  # type: ignore[assignment]
    backend = SimulatedBackend(spec)
    time.sleep(max(0, ready_at - time.monotonic()))
    return backend


if __name__ == "__main__":
    spec = worker.read_spec(SimulatedSpec)
    worker.serve(spec, lambda: load(spec))
