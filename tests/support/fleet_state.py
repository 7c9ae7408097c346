"""A fleet's state and a cluster to roll it on, with neither Ray nor models."""

import contextlib
from types import SimpleNamespace

from msgspec.structs import replace

from stopline.app.api.admin import routes as admin
from stopline.app.api.web import routes as web
from stopline.app.control import status
from stopline.app.control.operations import Operation
from stopline.app.control.rollout import RevisionStatus
from stopline.app.control.state import FleetState
from stopline.app.graph.settings import Settings
from stopline.app.ingress.connect import Subgraph
from stopline.app.ingress.service import CheckedModel
from stopline.deployments.engine.selection import select_engine
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.control import DesiredState
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.messages.status import GroupStatus
from tests.support.api import ScriptedService, as_fleet, serving

INFO = ModelInfo(identity="", max_seq_len=8, vocab_size=8, eos_token_ids=())


def check(asked):
    if asked.model == "missing":
        raise StartupError("no such model")
    settings = select_engine(asked.model_copy(update={"engine": "pytorch"}), asked.device == "cuda")
    return CheckedModel(settings, replace(INFO, fingerprint=f"{asked.model} {asked.dtype}"))


def make_subgraph(checked, tag=""):
    return Subgraph(*checked, SimpleNamespace(deployment_name=f"{checked.settings.model_names[0]}{tag}"))


def make_state(**args):
    settings = Settings.parse(args)
    return FleetState.first("b", settings, [make_subgraph(check(each)) for each in settings.entries()])


class FakeCluster:
    """A group takes a place for each rank. It starts and leaves within some looks at it, as `rng` has it.

    A group fails to start if `fails(revision, number of the group)`. `history` has, for each moment, the
    ready groups and the share of each revision.
    """

    def __init__(self, state, places, rng, fails=lambda revision, number: False):
        self.state, self.places, self.history = state, places, []
        self._rng, self._fails, self._failures = rng, fails, {}
        self._ranks = {key: each.settings.num_ranks for key, each in state.revisions.items()}
        self.groups = {key: ["ready"] * each.settings.min_replicas for key, each in state.revisions.items()}
        self.open = dict.fromkeys(self.groups, 0)
        self.desired = {}  # by fingerprint

    async def publish(self, state):
        assert state.version == self.state.version + 1
        self.state = state
        self._step()

    async def deploy(self, checked, tag):
        subgraph = make_subgraph(checked, f"-{tag}")
        key = subgraph.engine.deployment_name
        self.groups[key], self.open[key], self._ranks[key] = [], 0, checked.settings.num_ranks
        return subgraph

    async def delete(self, subgraph):
        assert not self.open[subgraph.engine.deployment_name], "deleted under a request"
        return []

    async def count(self, revision):
        self._step()
        groups = self.groups[revision.id]
        leaving = groups.count("leaving")
        staying, ready = len(groups) - leaving, groups.count("ready")
        return RevisionStatus(
            staying, leaving, ready, True, self.open[revision.id], self._failures.get(revision.id)
        )

    async def has_room(self, settings, patience_s):
        return self._count_free() >= settings.num_ranks

    async def read_desired(self, revision):
        info = revision.subgraph.info
        return self.desired.setdefault(info.fingerprint, DesiredState.initial(info))

    async def set_weights(self, revision, weights):
        assert not self.groups[revision.id], "a group has started on other weights"
        await self.desire(revision, weights=weights)

    async def desire(self, revision, **changes):
        state = await self.read_desired(revision)
        self.desired[state.base] = replace(state, **changes)

    def _count_free(self):
        return self.places - sum(len(groups) * self._ranks[key] for key, groups in self.groups.items())

    def _step(self):
        revisions = self.state.revisions
        for key, groups in self.groups.items():
            revision, staying = revisions.get(key), [each for each in groups if each != "leaving"]
            wanted = self._find_size(revision, len(staying))
            leaving = [each for each in groups if each == "leaving" and self._rng.random() < 0.7]
            if len(staying) > wanted:
                has_successor = revision and "ready" in self.groups.get(revision.successor, ())
                assert wanted or has_successor or not self.open[key], "its last group left under a request"
                staying, leaving = staying[:wanted], leaving + ["leaving"] * (len(staying) - wanted)
            if "starting" in staying and self._rng.random() < 0.5:
                staying.remove("starting")
                if self._fails(revision, len(staying) + 1):
                    self._failures[key] = "out of memory"
                else:
                    staying.insert(0, "ready")
            self.groups[key] = staying + leaving
            if len(staying) < wanted and self._count_free() >= self._ranks[key] and key not in self._failures:
                self.groups[key].insert(len(staying), "starting")
            has_requests = revision and revision.share and "ready" in staying
            self.open[key] = 3 if has_requests else max(0, self.open[key] - 1)
        self.history.append(
            {key: (self.groups[key].count("ready"), each.share) for key, each in revisions.items()}
        )

    def _find_size(self, revision, present):
        if revision is None or revision.held_at is not None:
            return revision.held_at if revision else 0
        fewest = revision.settings.min_replicas
        return min(max(present, fewest), revision.settings.max_replicas or max(1, fewest))


class ScriptedControl:
    """Records what it is asked. An operation shows one more of `steps` at each look, then `error`."""

    def __init__(self):
        self.asked, self.changes, self.steps, self.error = [], [], [], None
        self.operation = None

    async def apply(self, args, *, is_dry_run):
        self.asked.append((args, is_dry_run))
        self.operation = Operation.begin("apply")
        self.operation.changes = self.changes
        return self.operation

    async def watch(self, operation_id=None, num_seen=None):
        operation = self.operation
        if operation_id and operation and operation_id == operation.id:
            operation.steps = self.steps[: num_seen + 1]
            if num_seen == len(self.steps):
                operation.state, operation.error = "failed" if self.error else "done", self.error
        return operation if operation and operation_id in (None, operation.id) else None

    async def load(self, name):
        self.asked.append(("load", name))

    async def unload(self, name):
        self.asked.append(("unload", name))


def make_group(name, model, **fields):
    usual = {"node": "10.0.0.7", "started_at": 0, "state": "serving", "weights": "fp_3c1d9a0be47f5521"}
    return GroupStatus(id=name, deployment=model, model=model, **usual | fields)


@contextlib.asynccontextmanager
async def serving_admin(state, **options):
    """The admin routes and the page. Its status follows `groups`, `decisions` and `latencies`."""
    models, control, observed = as_fleet(ScriptedService()), ScriptedControl(), status.Observed([], {}, {})

    async def describe():
        return status.describe(state, observed)

    async with serving(
        models, extra_routes=[*admin.routes(models, control, describe), *web.routes()], **options
    ) as api:
        vars(api).update(observed._asdict(), control=control)
        yield api
