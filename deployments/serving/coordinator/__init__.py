"""The one actor of each application, at which its replicas meet."""

from stopline.deployments.serving.coordinator.client import (
    CoordinatorClient,
    call_coordinator,
    own_coordinator,
)

__all__ = ["CoordinatorClient", "call_coordinator", "own_coordinator"]
