"""What a rollout does to Serve.

To run a graph again would replace every replica in it, and cannot be done at all from within a config's or a
user's application. So a new revision's deployments are small applications of their own, and those that it
replaces in the first graph are scaled to zero.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import ray
from msgspec.structs import replace
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus

from stopline.app.control.publishing import CONFIRM, RevisionView, publish
from stopline.app.control.rollout import POLL_S, RevisionStatus
from stopline.app.control.state import FleetState, Revision, name_of
from stopline.app.graph import scaling
from stopline.app.graph.failures import find_cause
from stopline.app.graph.settings import Settings
from stopline.app.graph.stages import bind_model
from stopline.app.ingress.connect import Subgraph
from stopline.app.ingress.service import CheckedModel
from stopline.deployments.channel import Pool
from stopline.deployments.fleet.tables.register import SharedState
from stopline.deployments.messages.control import DesiredState, Weights
from stopline.deployments.messages.errors import ServingError, StartupError
from stopline.deployments.messages.status import GroupStatus
from stopline.deployments.serving.autoscaling import PART_OF
from stopline.deployments.serving.coordinator import CoordinatorClient
from stopline.deployments.serving.discovery import Discovery

_CONFIRM_WAIT_S = 300.0  # an ingress replica may have a tokenizer to load
_PLACEMENT_WAIT_S = 2.0


class ServeCluster:
    def __init__(self, application: str, build: str, ingress: str, stage: str) -> None:
        """`ingress` is that deployment's name, and `stage` its name in the directory."""
        self.coordinator = CoordinatorClient(application)
        self._application, self._build, self._ingress = application, build, ingress
        self._state: FleetState | None = None
        self._replicas = Pool("Ingress")
        self._discovery = Discovery(self.coordinator)
        self._discovery.subscribe(stage, self._replicas.update)

    async def publish(self, state: FleetState) -> None:
        self._state = state
        await self._ask_ingress(is_new=True)

    async def deploy(self, model: CheckedModel, tag: str) -> Subgraph:
        inherited = dict(ray.get_runtime_context().runtime_env)  # the application's own, such as its packages

        def run(deployment: Any, name: str, options: scaling.Options, *args: Any) -> DeploymentHandle:
            actor = options["ray_actor_options"]
            variables = inherited.get("env_vars", {}) | actor["runtime_env"]["env_vars"]
            actor["runtime_env"] = inherited | {"env_vars": variables}
            options["autoscaling_config"]["initial_replicas"] = 0
            name = f"{name}-{tag}"
            application = deployment.options(name=name, **options).bind(*args)
            target = serve.RunTarget(application, f"{self._application}{PART_OF}{name}", route_prefix=None)
            return serve.run_many([target], wait_for_applications_running=False)[0]

        assert self._state is not None
        has_suffix = bool(self._state.settings.models)
        return await asyncio.to_thread(
            bind_model, model, self._build, run, has_suffix=has_suffix, is_alone=True
        )

    async def delete(self, subgraph: Subgraph) -> list[str]:
        for handle in subgraph.handles:
            if handle.app_name != self._application:
                await asyncio.to_thread(serve.delete, handle.app_name, _blocking=False)
        return [each.deployment_name for each in subgraph.handles if each.app_name == self._application]

    async def delete_strays(self, state: FleetState | None) -> None:
        """This build's applications that `state` does not name."""
        revisions = state.revisions.values() if state else ()
        wanted = {handle.app_name for each in revisions for handle in each.subgraph.handles}
        ours = re.compile(rf"{re.escape(self._application + PART_OF)}.*-{self._build}-\d+")
        for name in (await asyncio.to_thread(serve.status)).applications.keys() - wanted:
            if ours.fullmatch(name):
                await asyncio.to_thread(serve.delete, name, _blocking=False)

    async def is_over(self) -> bool:
        """Whether the application has been deleted, or a deploy has replaced every ingress replica."""
        status = (await asyncio.to_thread(serve.status)).applications.get(self._application)
        if status is None or status.status == ApplicationStatus.DELETING:
            return True
        if self._ingress not in status.deployments:
            return status.status == ApplicationStatus.RUNNING
        try:
            answers = await self._replicas.broadcast(CONFIRM, (self._build, 0))
        except ServingError:
            return False
        return bool(answers) and all(each is None for each in answers.values())

    async def count(self, revision: Revision) -> RevisionStatus:
        views = [each.get(revision.id, RevisionView()) for each in await self._ask_ingress(is_new=False)]
        applications = (await asyncio.to_thread(serve.status)).applications
        failures = [each.failure for each in views if each.failure]
        groups = await self.list_groups()
        failures += [each.failure for each in groups if each.failure and each.deployment == revision.id]
        num_staying = num_leaving = 0
        for handle in revision.subgraph.handles:
            application = applications.get(handle.app_name)
            if application and application.status == ApplicationStatus.DELETING:
                num_leaving += 1  # Serve no longer lists its replicas
            elif stage := application and application.deployments.get(handle.deployment_name):
                if stage.status in ("DEPLOY_FAILED", "UNHEALTHY"):
                    failures.append(find_cause(stage.message))
                states = Counter[str](stage.replica_states)
                num_leaving += states.pop("STOPPING", 0)
                num_staying += states.total() if handle.deployment_name == revision.id else 0
        return RevisionStatus(
            num_staying=num_staying,
            num_leaving=num_leaving,
            num_ready=min(each.num_groups for each in views),
            is_reachable=all(each.has_text_stages for each in views),
            num_open=sum(each.num_open for each in views),
            failure=failures[0] if failures else None,
        )

    async def list_groups(self) -> list[GroupStatus]:
        try:
            return list(await self.coordinator.call("list_groups"))
        except ServingError:
            return []

    async def has_room(self, settings: Settings, patience_s: float) -> bool:
        """Only a reservation tells, since what is free may be spread over nodes. It asks for nodes too."""
        if not (bundles := scaling.group_bundles(settings)):
            return True
        reservation = await asyncio.to_thread(ray.util.placement_group, bundles, "STRICT_SPREAD")
        try:
            return bool(await asyncio.to_thread(reservation.wait, max(patience_s, _PLACEMENT_WAIT_S)))
        finally:
            await asyncio.to_thread(ray.util.remove_placement_group, reservation)

    async def read_desired(self, revision: Revision) -> DesiredState:
        async with self._sharing(revision) as shared:
            return await shared.refresh()

    async def set_weights(self, revision: Revision, weights: Weights) -> None:
        async with self._sharing(revision) as shared:
            await shared.change(lambda state: replace(state, weights=weights))

    @asynccontextmanager
    async def _sharing(self, revision: Revision) -> AsyncIterator[SharedState]:
        """The ingress replicas hold it too, so it outlasts this."""
        initial = DesiredState.initial(revision.subgraph.info)
        shared = SharedState(name_of(revision), initial, self.coordinator.call)
        try:
            yield shared
        finally:
            await shared.close()

    def follow(self, state: FleetState) -> None:
        self._state = state

    async def _ask_ingress(self, *, is_new: bool) -> list[dict[str, RevisionView]]:
        """Waits out the restart of a replica or of the coordinator."""
        state, deadline = self._state, time.monotonic() + _CONFIRM_WAIT_S
        assert state is not None
        while time.monotonic() < deadline:
            try:
                if is_new:
                    await publish(self.coordinator.call, state, self._ingress)
                asking = self._replicas.broadcast(CONFIRM, (state.build, state.version))
                answers = await asyncio.wait_for(asking, 10)
                if views := [each for each in answers.values() if each is not None]:
                    return views
            except (ServingError, asyncio.TimeoutError):
                pass
            await asyncio.sleep(POLL_S)
        raise StartupError(f"the ingress did not take up the change in {_CONFIRM_WAIT_S:g} s")
