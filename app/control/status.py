"""What `/admin/status` says."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from stopline.app.control.changes import given
from stopline.app.control.state import FleetState, Model, Revision, name_of
from stopline.app.graph.settings import SERVER_WIDE, Settings
from stopline.app.ingress.service import UNLOADED, FailedModel
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.fleet.timing.targets import Targets
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.status import GroupStatus
from stopline.deployments.observability.recent import Latencies

Json = dict[str, Any]

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|(?<=password=)[^&\s]+")


class Observed(NamedTuple):
    """What the coordinator knows."""

    groups: Sequence[GroupStatus]
    decisions: Mapping[str, Any]  # the scaler's last, by deployment
    latencies: Latencies


def describe(state: FleetState, observed: Observed) -> Json:
    listed = set(map(name_of, state.models))
    models = [*state.models, *(each for each in state.unlisted if name_of(each) not in listed)]
    own = _dump(state.settings)
    return {
        "settings": {name: own[name] for name in SERVER_WIDE if name != "models"},
        "models": [_describe_model(state, model, observed) for model in models],
    }


def _describe_model(state: FleetState, model: Model, observed: Observed) -> Json:
    name, settings = name_of(model), _dump(model.settings)
    revisions = [key for key, each in state.revisions.items() if name_of(each) == name]
    groups = [each for each in observed.groups if each.model == name]
    # A failure that a rollout has gone back from is the change's to tell.
    groups = [each for each in groups if each.deployment in revisions or not each.failure]
    decision = observed.decisions.get(model.id) if isinstance(model, Revision) else None
    failure = next((each.failure for each in groups if each.failure), None)
    asked = model.asked if isinstance(model, Revision) else model.settings
    return {
        "name": name,
        "state": _name_state(state, model, groups, len(revisions)),
        "reason": model.reason if isinstance(model, FailedModel) else failure,
        "task": model.subgraph.info.task if isinstance(model, Revision) else None,
        "ranks": model.settings.num_ranks,
        "settings": {key: value for key, value in settings.items() if key not in SERVER_WIDE},
        "settings_given": [key for key in settings if key in given(asked) and key not in SERVER_WIDE],
        "targets": _settle_targets(model.settings, groups)._asdict(),
        "latency": observed.latencies.get(name, {}),
        "scaling": decision and decision._asdict(),
        "groups": msgspec.to_builtins(groups),
    }


def _name_state(state: FleetState, model: Model, groups: Sequence[GroupStatus], num_revisions: int) -> str:
    if isinstance(model, FailedModel):
        return "starting" if num_revisions else "unloaded" if model.reason == UNLOADED else "failed"
    if state.find(name_of(model)) is None:
        return "starting" if model.held_at is not None else "draining"
    if num_revisions > 1:
        return "rolling"
    states = {each.state for each in groups}
    order = "serving", "updating", "paused", "asleep", "starting", "failed"
    return next(
        (each for each in order if each in states), "starting" if model.settings.min_replicas else "idle"
    )


def _settle_targets(settings: Settings, groups: Sequence[GroupStatus]) -> Targets:
    fits = [each.step_model for each in groups if each.step_model]
    middle = {name: statistics.median(fit[name] for fit in fits) for name in fits[0]} if fits else {}
    return Targets.settle(settings.part(RoutingConfig), StepModel(**{"base_ms": 1, **middle}))


def _dump(settings: Settings) -> Json:
    values = settings.model_dump(mode="json", warnings=False)
    return {name: hide_credentials(each) if isinstance(each, str) else each for name, each in values.items()}


def hide_credentials(text: str) -> str:
    return _CREDENTIALS.sub(lambda found: "***@" if found[0].endswith("@") else "***", text)
