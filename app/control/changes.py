"""Compares the settings that are wanted with those in force."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from stopline.app.control.effects import LIVE, OPERATORS_OWN, effect_of
from stopline.app.control.state import FleetState, Revision, asked_of, name_of
from stopline.app.graph.settings import SERVER_WIDE, Settings
from stopline.app.ingress.service import UNLOADED
from stopline.deployments.engine.selection import select_engine
from stopline.deployments.messages.errors import StartupError

Action = Literal["live", "roll", "add", "remove", "retry"]

_OF_SERVER = {*SERVER_WIDE, "min_stage_replicas", "max_stage_replicas", "target_streams"} - {"models"}
_OF_MODEL = [name for name in Settings.model_fields if name not in SERVER_WIDE]
_SOURCES_OF_CODE = ("model", "revision", "tokenizer", "draft_model")


@dataclass(frozen=True)
class PlannedChange:
    action: Action
    model: str | None  # None for the server as a whole
    asked: Settings
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # before and after

    def describe(self) -> dict[str, Any]:
        values = {name: {"from": old, "to": new} for name, (old, new) in self.settings.items()}
        return {"action": self.action, "model": self.model, "settings": values}


def given(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def read_wanted(state: FleetState, args: Mapping[str, Any], *, is_operator: bool) -> Settings:
    """What only a restart changes stays as it is unless `args` names it. Raises `StartupError`."""
    fixed = [name for name in Settings.model_fields if effect_of(name) == "restart"]
    wanted = Settings.parse(
        {name: value for name, value in given(state.settings).items() if name in fixed} | {**args}
    )
    for name in fixed:
        if getattr(wanted, name) != getattr(state.settings, name):
            raise StartupError(f"{name} differs from the running server's, and only a restart can change it")
    if not is_operator:
        is_default = [each.settings.model for each in state.models] == [wanted.model]
        if not (wanted.models or "model" in args or is_default):
            raise StartupError(
                "the settings name no model, so the default one would replace those that are served: "
                "give all that the server is to have, with model or models"
            )
        allowed = [*state.deployed.entries(), *map(asked_of, state.models)]
        for entry in wanted.entries():
            _check_runs_no_new_code(entry, state.settings, allowed)
    return wanted


def _check_runs_no_new_code(entry: Settings, server: Settings, allowed: list[Settings]) -> None:
    refused = [
        name
        for name in OPERATORS_OWN
        if (value := getattr(entry, name, None))
        and all(value != getattr(each, name) for each in (server, *allowed))
    ]
    if _trusts_code(entry) and not any(
        _trusts_code(each) and not _compare(each, entry, _SOURCES_OF_CODE) for each in allowed
    ):
        refused.append("trust_remote_code")
    if refused:
        raise StartupError(f"{entry.model_names[0]}: {refused[0]} can only be set when the server starts")


def _trusts_code(entry: Settings) -> bool:
    return entry.trust_remote_code or bool(entry.tensorrt_args.get("trust_remote_code"))


def find_changes(state: FleetState, wanted: Settings, failing: Collection[str] = ()) -> list[PlannedChange]:
    """`failing` names the models whose groups could not load, which are worth another try."""
    changes = []
    is_alone = not (wanted.models or state.settings.models)  # then its one model shows the rest
    shown = [name for name in Settings.model_fields if name in (SERVER_WIDE if is_alone else _OF_SERVER)]
    own = _compare(state.settings, wanted, [name for name in shown if name != "models"])
    entries = {entry.model_names[0]: entry for entry in wanted.entries()}
    kept = [name for name in map(name_of, state.models) if name in entries]
    if kept != (reordered := [name for name in entries if name in kept]):  # the first is the default
        own["models"] = kept, reordered
    if own:
        changes.append(PlannedChange("live", None, wanted, own))
    for name, entry in entries.items():
        model = state.find(name)
        if isinstance(model, Revision):
            differences = _find_differences(model, entry)
            has_other_stages = (model.asked.for_prefill() is None) != (entry.for_prefill() is None)
            if has_other_stages or any(effect_of(each) != "live" for each in differences):
                changes.append(PlannedChange("roll", name, entry, differences))
            elif name in failing:
                changes.append(PlannedChange("retry", name, entry, differences))
            elif differences:
                changes.append(PlannedChange("live", name, entry, differences))
        else:
            is_same = model and model.reason != UNLOADED and not _compare(model.settings, entry, _OF_MODEL)
            changes.append(PlannedChange("retry" if is_same else "add", name, entry))
    gone = [each for each in state.models if name_of(each) not in entries]
    return changes + [PlannedChange("remove", name_of(each), asked_of(each)) for each in gone]


def _find_differences(revision: Revision, entry: Settings) -> dict[str, tuple[Any, Any]]:
    """To write down what `auto` has chosen changes nothing."""
    in_force = revision.settings
    found = _compare(revision.asked, entry, _OF_MODEL)
    # Some defaults depend on the device, so a value means more when it is given.
    if not found.keys() & {"engine", "device"}:
        before, after = (
            select_engine(each.model_copy(update={"engine": in_force.engine}), in_force.device == "cuda")
            for each in (revision.asked, entry)
        )
        found.pop("max_batch_size", None)
        found |= _compare(before, after, ["max_batch_size"])
    settled = {name for name in found if getattr(entry, name) == getattr(in_force, name)}
    return {name: found[name] for name in found if effect_of(name) == "live" or name not in settled}


def _compare(old: Settings, new: Settings, names: Iterable[str]) -> dict[str, tuple[Any, Any]]:
    differing = {name for name in names if getattr(old, name) != getattr(new, name)}
    before, after = (each.model_dump(mode="json", include=differing) for each in (old, new))
    return {name: (before[name], after[name]) for name in after}


def with_live_settings(state: FleetState, wanted: Settings, entries: Mapping[str, Settings]) -> FleetState:
    """Gives the server, and each model that `entries` names, those of its wanted settings that are live."""
    for model in state.models:
        if isinstance(model, Revision) and (entry := entries.get(name_of(model))):
            update = {name: getattr(entry, name) for name in _compare(model.asked, entry, LIVE)}
            subgraph = replace(model.subgraph, settings=model.settings.model_copy(update=update))
            state = state.changing(model.id, asked=entry, subgraph=subgraph)
    return replace(state, settings=wanted)
