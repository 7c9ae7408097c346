"""Carries out a list of changes, one model at a time."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from stopline.app.control.changes import PlannedChange, with_live_settings
from stopline.app.control.rollout import Rollout
from stopline.app.control.state import Revision, asked_of, name_of
from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import UNLOADED, CheckedModel, FailedModel
from stopline.deployments.messages.config import StopConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.stop.registry import check_config

Check = Callable[[Settings], CheckedModel]  # reads the model's files; raises `StartupError`


async def check_changes(
    changes: Sequence[PlannedChange], check: Check
) -> dict[str, CheckedModel | FailedModel]:
    """Raises `StartupError`, unless for a model that had failed before and is asked for as it was."""
    checked: dict[str, CheckedModel | FailedModel] = {}
    for change in changes:
        if (name := change.model) is None or change.action == "remove":
            continue
        try:
            if change.action == "live":
                await asyncio.to_thread(check_config, change.asked.part(StopConfig))
            else:
                checked[name] = await asyncio.to_thread(check, change.asked)
        except StartupError as error:
            if change.action != "retry":
                raise StartupError(f"{name}: {error}") from None
            checked[name] = FailedModel(change.asked, str(error))
    return checked


async def apply(
    rollout: Rollout,
    wanted: Settings,
    changes: Sequence[PlannedChange],
    checked: dict[str, CheckedModel | FailedModel],
) -> None:
    """Raises `StartupError`. Then the models that had rolled by then stay so, and all else is as it was."""
    before = rollout.state
    entries = {entry.model_names[0]: entry for entry in wanted.entries()}
    staying = {name: entry for name, entry in entries.items() if name not in checked}
    doomed = [each.model for each in changes if each.model and each.action == "remove"]
    retried = [each.model for each in changes if each.model and each.action == "retry"]
    await rollout.publish(with_live_settings(before, wanted, staying))  # first, since it may free room
    try:
        for name, model in checked.items():
            if name not in retried and isinstance(model, CheckedModel):
                await rollout.serve(entries[name], model, doomed)
                await _remove_emptied(rollout, doomed)
    except Exception:
        earlier = {name_of(each): asked_of(each) for each in before.models if name_of(each) in staying}
        await rollout.publish(with_live_settings(rollout.state, before.settings, earlier))
        raise
    places = {name: place for place, name in enumerate([*entries, *doomed])}  # the first is the default
    in_order = sorted(rollout.state.models, key=lambda model: places[name_of(model)])
    await rollout.publish(replace(rollout.state, models=tuple(in_order)))
    for name in doomed:
        await rollout.remove(name)
    await _retry(rollout, {name: (entries[name], checked[name]) for name in retried})


async def _remove_emptied(rollout: Rollout, doomed: list[str]) -> None:
    """A model that has given its room to another is gone already. The other doomed ones serve on for now."""
    for name in list(doomed):
        if isinstance(model := rollout.state.find(name), Revision) and model.held_at == 0:
            doomed.remove(name)
            await rollout.remove(name)
    await rollout.settle()


async def _retry(rollout: Rollout, models: dict[str, tuple[Settings, CheckedModel | FailedModel]]) -> None:
    """Last, so that a model that was broken all along holds up no other change."""
    failures = []
    for name, (asked, model) in models.items():
        try:
            if isinstance(model, FailedModel):
                raise StartupError(f"{name}: {model.reason}")
            await rollout.serve(asked, model)
        except StartupError as error:
            failures.append(str(error))
    if failures:
        raise StartupError(f"all else is applied, but this still fails: {'; '.join(failures)}")


async def load(rollout: Rollout, name: str, check: Check) -> None:
    """Serves a listed model's files as they are now."""
    if (model := rollout.state.find(name)) is None:
        raise StartupError(f"{name} is no longer listed")
    checked = await asyncio.to_thread(check, asked_of(model))
    if isinstance(model, Revision) and model.subgraph.info == checked.info:  # another caller came first
        return
    await rollout.serve(asked_of(model), checked, keeps_update=False)


async def unload(rollout: Rollout, name: str) -> None:
    """The model stays listed, for `load`."""
    if isinstance(model := rollout.state.find(name), Revision):
        await rollout.remove(name, FailedModel(model.asked, UNLOADED))
