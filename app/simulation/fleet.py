"""One deployment of groups with its routers. It starts and stops groups as Serve does."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stopline.app.simulation.clock import HOP_S, VirtualClock
from stopline.app.simulation.group import GroupTemplate, VirtualGroup
from stopline.deployments.fleet.routing import Router
from stopline.deployments.fleet.scaling.scaler import DeploymentSize, Scaler
from stopline.deployments.fleet.scaling.work import SAMPLE_EVERY_S
from stopline.deployments.messages.reports import GroupReport


class GroupCount(NamedTuple):
    at_s: float
    ready: int
    held: int  # groups hold their GPUs while they start and while they drain


class VirtualFleet:
    def __init__(self, template: GroupTemplate, scaler: Scaler, clock: VirtualClock) -> None:
        """Its fewest groups are ready from the start."""
        self.ready: dict[str, VirtualGroup] = {}  # oldest first
        self.waiting: list[Callable[[], None]] = []  # called once there is a group
        self.counts: list[GroupCount] = []
        self._template = template
        self._scaler = scaler
        self._routers: list[Router] = []
        self._clock = clock
        self._names = map(str, itertools.count())
        self._starting: list[str] = []
        self._draining: dict[str, VirtualGroup] = {}
        for _ in range(scaler.rules.min_replicas):
            self._open(next(self._names))
        self._count()
        if scaler.rules.min_replicas < scaler.rules.max_replicas:
            clock.call_later(0, self._scale)

    @property
    def can_wake(self) -> bool:
        return not (self.ready or self.waiting) and self._scaler.rules.max_replicas > 0

    def subscribe(self, router: Router) -> Router:
        self._routers.append(router)
        for name, group in self.ready.items():
            router.update(name, group.reporter.snapshot())
        return router

    def _scale(self) -> None:
        for group in (*self.ready.values(), *self._draining.values()):
            if sample := group.sample():
                self._scaler.hear(group.name, sample)
        ordered = len(self.ready) + len(self._starting)
        wanted = self._scaler.decide(
            DeploymentSize(len(self.ready), ordered, len(self.waiting)), self._clock.now
        )
        for _ in range(ordered, wanted):
            self._starting.append(name := next(self._names))
            self._clock.call_later(self._template.engine.profile.startup_s, self._finish_starting, name)
        for _ in range(wanted, ordered):
            self._stop_newest()
        self._count()
        self._clock.call_later(SAMPLE_EVERY_S, self._scale)

    def _finish_starting(self, name: str) -> None:
        if name in self._starting:
            self._starting.remove(name)
            self._open(name)
            self._count()
            waiting, self.waiting = self.waiting, []
            for retry in waiting:
                retry()

    def _open(self, name: str) -> None:
        publish = partial(self._clock.call_later, HOP_S, self._deliver)
        self.ready[name] = group = VirtualGroup(name, self._template, self._clock, publish)
        self._deliver(name, group.reporter.snapshot())

    def _deliver(self, name: str, report: GroupReport) -> None:
        if name in self.ready:
            for router in self._routers:
                router.update(name, report)

    def _stop_newest(self) -> None:
        if self._starting:
            self._starting.pop()
            return
        name, group = self.ready.popitem()
        for router in self._routers:
            router.remove(name)
        if group.num_open:
            self._draining[name] = group
            group.on_empty = partial(self._finish_draining, name)

    def _finish_draining(self, name: str) -> None:
        del self._draining[name]
        self._count()

    def _count(self) -> None:
        counts = len(self.ready), len(self.ready) + len(self._starting) + len(self._draining)
        if not self.counts or self.counts[-1][1:] != counts:
            self.counts.append(GroupCount(self._clock.now, *counts))
