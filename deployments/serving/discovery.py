"""Finds the replicas of other stages, and starts one for a stage that has scaled to zero."""

import asyncio
import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial

from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from stopline.deployments.channel import Listing, Pool
from stopline.deployments.messages.errors import NoReplicaError, ServingError
from stopline.deployments.serving.coordinator import CoordinatorClient, own_coordinator

_RETRY_S = 1.0
_WAKE_S = 30.0  # long enough for Serve to hear of the call

OnListings = Callable[[Mapping[str, Listing]], None]


class Discovery:
    """Follows one application's directory. While that is away, the last listings stand."""

    def __init__(self, coordinator: CoordinatorClient) -> None:
        self._coordinator = coordinator
        self._listings: dict[str, dict[str, Listing]] = {}
        self._subscribers: defaultdict[str, list[OnListings]] = defaultdict(list)
        self._watching = asyncio.create_task(self._watch())

    def find(self, stage: str) -> Mapping[str, Listing]:
        return self._listings.get(stage, {})

    def subscribe(self, stage: str, on_listings: OnListings) -> None:
        self._subscribers[stage].append(on_listings)
        on_listings(self.find(stage))

    def unsubscribe(self, stage: str, on_listings: OnListings) -> None:
        self._subscribers[stage].remove(on_listings)

    def close(self) -> None:
        self._watching.cancel()

    async def _watch(self) -> None:
        version = ""
        while True:
            try:
                version, listings = await self._coordinator.call("watch_directory", version)
            except ServingError:
                await asyncio.sleep(_RETRY_S)
                continue
            if listings is not None:
                self._listings = listings
                for stage, subscribers in self._subscribers.items():
                    for on_listings in subscribers:
                        on_listings(listings.get(stage, {}))


@cache
def own_discovery() -> Discovery:
    """In a replica, on the loop that serves its calls."""
    return Discovery(own_coordinator())


def open_pool(stage: DeploymentHandle, patience_s: float) -> Pool:
    pool = Pool(stage.deployment_name, patience_s, partial(_wake, stage))
    own_discovery().subscribe(stage.deployment_name, pool.update)
    return pool


def close_pool(pool: Pool) -> None:
    own_discovery().unsubscribe(pool.stage, pool.update)
    pool.update({})  # a call that is still open keeps its connection


class Waker:
    """Calling it starts a stage that has scaled to zero, for the sake of later requests."""

    def __init__(self, stage: DeploymentHandle) -> None:
        self._stage = stage
        self._waking: asyncio.Task[None] | None = None

    def __call__(self) -> None:
        if self._waking is None or self._waking.done():
            self._waking = asyncio.create_task(self._wake())

    async def _wake(self) -> None:
        with contextlib.suppress(NoReplicaError, asyncio.TimeoutError):
            await asyncio.wait_for(_wake(self._stage), _WAKE_S)


async def _wake(stage: DeploymentHandle) -> None:
    """A Serve call that waits for a replica is what starts one, and counts as load until then."""
    with contextlib.suppress(ServingError):  # Serve would start one without asking the scaler
        while not await own_coordinator().call("may_start", stage.deployment_name):
            await asyncio.sleep(_RETRY_S)
    # In the caller's context, Serve's throughput mode would cancel it along with the caller's other calls.
    response = contextvars.Context().run(stage.wake.remote)
    try:
        await response
    except DeploymentUnavailableError:
        message = f"the {stage.deployment_name} failed to start; the server's log says why"
        raise NoReplicaError(message) from None
    except RayError:
        pass  # that replica has died, and Serve replaces it unasked
    except asyncio.CancelledError:
        response.cancel()  # or it would wait on without us
        raise
