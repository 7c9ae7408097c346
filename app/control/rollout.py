"""Replaces, adds and removes a model's groups, in an order that fails no request."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from stopline.app.control.state import FleetState, Revision, name_of
from stopline.app.graph.settings import Settings
from stopline.app.ingress.connect import Subgraph
from stopline.app.ingress.service import CheckedModel, FailedModel
from stopline.deployments.messages.control import DesiredState, Weights
from stopline.deployments.messages.errors import StartupError

POLL_S = 0.25
_NEW_NODE_WAIT_S = 600  # with `wait_for_gpus`, before an old group gives up its place
_OF_CHECKPOINT = ("model", "revision", "tensorrt_engine_dir", "weights_root")


class RevisionStatus(NamedTuple):
    num_staying: int  # groups that are starting or running
    num_leaving: int  # replicas of any of its stages, which still hold their room
    num_ready: int
    is_reachable: bool  # every ingress replica has its text stages
    num_open: int  # requests
    failure: str | None


class Cluster(Protocol):
    async def publish(self, state: FleetState) -> None:
        """Returns once every ingress replica follows it."""

    async def deploy(self, model: CheckedModel, tag: str) -> Subgraph:
        """With no replicas yet."""

    async def delete(self, subgraph: Subgraph) -> list[str]:
        """Returns the deployments that cannot be deleted."""

    async def count(self, revision: Revision) -> RevisionStatus: ...

    async def has_room(self, settings: Settings, patience_s: float) -> bool:
        """For one more group."""

    async def read_desired(self, revision: Revision) -> DesiredState: ...

    async def set_weights(self, revision: Revision, weights: Weights) -> None:
        """For the groups that it has yet to start."""


class Rollout:
    """Its methods raise `StartupError`, and then leave the model as it was."""

    def __init__(self, cluster: Cluster, state: FleetState, say: Callable[[str], None]) -> None:
        self.state = state
        self._cluster = cluster
        self._say = say

    async def publish(self, state: FleetState) -> None:
        self.state = replace(state, version=self.state.version + 1)
        await self._cluster.publish(self.state)

    async def serve(
        self, asked: Settings, checked: CheckedModel, doomed: Sequence[str] = (), *, keeps_update: bool = True
    ) -> None:
        """Adds the model or rolls it. If room is short, it takes that of the `doomed` models first."""
        name = asked.model_names[0]
        await self._check_awake(name)
        listed = [each for each in map(self.state.find, (*doomed, name)) if isinstance(each, Revision)]
        sizes = {each.id: (await self._cluster.count(each)).num_staying for each in listed}
        old = next((each.id for each in listed if name_of(each) == name), None)
        wanted = await self._choose_size(checked.settings, sizes[old] if old else None)
        donors = [each for each, size in sizes.items() if size]  # one with none must stay free to wake

        subgraph = await self._cluster.deploy(checked, f"{self.state.build}-{self.state.version}")
        new = Revision(asked, subgraph, share=0, held_at=0)
        state = replace(self.state, unlisted=(*self.state.unlisted, new))
        for each in donors:
            state = state.changing(each, held_at=sizes[each], share=sizes[each])
        try:
            await self.publish(state)
            await self._wait_until_ready(new.id, 0)
            if old and keeps_update:
                await self._carry_update(self.state.revisions[old], new)
            await self._grow(new.id, wanted, donors, replacing=old if old in donors else None)
        except StartupError as error:
            self._say(f"{name}: going back, since {error}")
            await self._go_back(new.id, {each: sizes[each] for each in donors})
            raise StartupError(f"{name}: {error}") from None
        state = self.state.changing(new.id, share=1, held_at=None)
        state = state.listing(name, state.revisions[new.id])
        await self.publish(state.changing(old, share=0) if old else state)
        if old:
            await self._retire(old)

    async def remove(self, name: str, in_its_place: FailedModel | None = None) -> None:
        """Its open requests finish first."""
        model, state = self.state.find(name), self.state.listing(name, in_its_place)
        await self.publish(state.changing(model.id, share=0) if isinstance(model, Revision) else state)
        if isinstance(model, Revision):
            await self._retire(model.id)

    async def settle(self) -> None:
        """Ends whatever is half done: the listed revisions serve, and the others go."""
        state, unlisted = self.state, [each.id for each in self.state.unlisted]
        held = [
            key for key, each in state.revisions.items() if each.held_at is not None and key not in unlisted
        ]
        for key in held:
            state = state.changing(key, held_at=None, share=1, successor=None)
        for key in unlisted:
            state = state.changing(key, share=0)
        if held or unlisted:
            await self.publish(state)
        for key in unlisted:
            await self._retire(key)

    async def _check_awake(self, name: str) -> None:
        """Else the requests that its old groups hold would fail, and its new ones would go untried."""
        model = self.state.find(name)
        if isinstance(model, Revision) and (await self._cluster.read_desired(model)).is_stopped:
            raise StartupError(f"{name} is paused or asleep, and cannot roll before /resume or /wake_up")

    async def _carry_update(self, old: Revision, new: Revision) -> None:
        """Trained weights outlast a change of settings, unless that names another checkpoint."""
        weights, base = (await self._cluster.read_desired(old)).weights, new.subgraph.info.fingerprint
        if not weights.folder or base == old.subgraph.info.fingerprint:  # then the two share one state
            return
        is_same = all(getattr(old.asked, each) == getattr(new.asked, each) for each in _OF_CHECKPOINT)
        if is_same:
            await self._cluster.set_weights(new, weights.rebase(base))
        self._say(f"{name_of(new)}: {'keeps' if is_same else 'gives up'} the weights {weights.version!r}")

    async def _choose_size(self, settings: Settings, num_old: int | None) -> int:
        most = settings.max_replicas or max(1, settings.min_replicas)
        size = min(max(num_old or 0, settings.min_replicas), most)
        # A model that has scaled to zero is not given up for one that has never started.
        return 1 if num_old == size == 0 and await self._cluster.has_room(settings, 0) else size

    async def _grow(self, key: str, size: int, donors: Sequence[str], replacing: str | None) -> None:
        """One group at a time. The revision that it is `replacing` shrinks in proportion."""
        revision = self.state.revisions[key]
        first, num_old = self._held(key), self._held(replacing) if replacing else 0
        for count in range(first + 1, size + 1):
            if not await self._make_room(revision.settings, donors):
                if count > max(1, revision.settings.min_replicas):
                    return
                raise StartupError(f"the cluster has no room for group {count} of {size}")
            self._say(f"{name_of(revision)}: starting group {count} of {size}")
            await self.publish(self.state.changing(key, held_at=count))
            await self._wait_until_ready(key, count)
            await self.publish(self.state.changing(key, share=count))
            if replacing:
                if revision.can_continue(self.state.revisions[replacing]):
                    await self.publish(self.state.changing(replacing, successor=key))
                await self._shrink(replacing, num_old * (size - count) // (size - first))

    async def _make_room(self, settings: Settings, donors: Sequence[str]) -> bool:
        patience_s = _NEW_NODE_WAIT_S if settings.wait_for_gpus else 0
        while not await self._cluster.has_room(settings, patience_s):
            revisions = [self.state.revisions[each] for each in donors]
            counts = [await self._cluster.count(each) for each in revisions]
            patience_s = 0
            if any(
                c.num_leaving or c.num_staying > self._held(r.id)
                for r, c in zip(revisions, counts, strict=True)
            ):
                await asyncio.sleep(POLL_S)
            elif await self._cluster.has_room(settings, 0):  # the last of them may have left just now
                break
            elif donor := next((each for each in revisions if each.held_at), None):
                self._say(f"{name_of(donor)}: no spare room, so one of its groups leaves first")
                await self._shrink(donor.id, self._held(donor.id) - 1)
            else:
                return settings.wait_for_gpus
        return True

    async def _shrink(self, key: str, size: int) -> None:
        if size < self._held(key):
            await self.publish(self.state.changing(key, share=size))
            # A request that has been given to it needs a group to the end.
            if not size and not self.state.revisions[key].successor:
                await self._wait_until_idle(key)
            await self.publish(self.state.changing(key, held_at=size))

    async def _go_back(self, new: str, sizes: dict[str, int]) -> None:
        state = self.state.changing(new, held_at=self.state.revisions[new].share)
        for key in sizes:
            state = state.changing(key, successor=None)
        await self.publish(state)
        for key, size in sizes.items():
            with contextlib.suppress(StartupError):  # its scaler goes on trying
                await self._grow(key, size, [new], replacing=None)
        await self.settle()

    async def _retire(self, key: str) -> None:
        revision = self.state.revisions[key]
        self._say(f"{name_of(revision)}: stopping {key} once its requests have ended")
        await self._wait_until_idle(key)
        kept = await self._cluster.delete(revision.subgraph)
        others = tuple(each for each in self.state.unlisted if each.id != key)
        await self.publish(replace(self.state, unlisted=others, retired=(*self.state.retired, *kept)))
        await self._poll(
            revision, lambda c: not c.num_staying + c.num_leaving, revision.settings.drain_timeout_s
        )

    async def _wait_until_ready(self, key: str, size: int) -> None:
        def is_ready(found: RevisionStatus) -> bool:
            if found.failure:
                raise StartupError(found.failure)
            return found.is_reachable and found.num_ready >= size

        revision = self.state.revisions[key]
        patience_s = revision.settings.start_timeout_s + _NEW_NODE_WAIT_S * revision.settings.wait_for_gpus
        if not await self._poll(revision, is_ready, patience_s):
            raise StartupError(f"it was not ready after {patience_s:g} s (start_timeout_s)")

    async def _wait_until_idle(self, key: str) -> None:
        revision = self.state.revisions[key]
        await asyncio.sleep(POLL_S)  # a request counts only from a moment after it was given a revision
        await self._poll(revision, lambda found: not found.num_open, revision.settings.drain_timeout_s)

    async def _poll(
        self, revision: Revision, is_done: Callable[[RevisionStatus], bool], patience_s: float
    ) -> bool:
        deadline = time.monotonic() + patience_s
        while not is_done(await self._cluster.count(revision)):
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(POLL_S)
        return True

    def _held(self, key: str) -> int:
        return self.state.revisions[key].held_at or 0
