"""Tells the replicas and the scaler what the state asks of each, and has the ingress confirm it."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from stopline.app.control.effects import live_values
from stopline.app.control.state import FleetState
from stopline.app.graph import scaling
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.messages.methods import Codec, Method

STATE = "/state"  # its key in the `ConfigStore`, where the others are deployments' names


class RevisionView(Struct, frozen=True):
    """As one ingress replica has it."""

    num_open: int = 0
    num_groups: int = 0
    has_text_stages: bool = False
    failure: str | None = None


# An ingress replica's. Given a build and a version, it answers once it follows that or a later one. A replica
# of another build answers None.
CONFIRM = Method("confirm", Codec(tuple[str, int]), Codec(dict[str, RevisionView] | None))


async def publish(call_coordinator: Callable[..., Awaitable[Any]], state: FleetState, ingress: str) -> None:
    """Raises `ServingError`. `ingress` is that deployment's name."""
    values = await asyncio.to_thread(_pack, state)
    successors = {key: each.successor for key, each in state.revisions.items() if each.successor}
    await call_coordinator(
        "publish", state.build, state.version, values, find_rules(state, ingress), successors
    )


def _pack(state: FleetState) -> dict[str, bytes]:
    values: dict[str, object] = {STATE: state}
    for revision in state.revisions.values():
        stages = [handle.deployment_name for handle in revision.subgraph.handles]
        values |= dict.fromkeys(stages, live_values(revision.settings))
    return {key: pickle.dumps(value) for key, value in values.items()}


def find_rules(state: FleetState, ingress: str) -> dict[str, ScalingRules]:
    own = scaling.stage_rules(state.settings, state.settings.target_streams)
    rules = {ingress: own} | dict.fromkeys(state.retired, _held(own, 0))
    for revision in state.revisions.values():
        subgraph, settings, held_at = revision.subgraph, revision.settings, revision.held_at
        groups = ScalingRules.of(settings)
        rules[revision.id] = groups if held_at is None else _held(groups, held_at)
        if subgraph.prefill and (own_settings := settings.for_prefill()):
            # Serving goes on without them, and a rollout may need their GPUs.
            readers = ScalingRules.of(own_settings)
            rules[subgraph.prefill.deployment_name] = readers if held_at is None else _held(readers, 0)
        if subgraph.preprocessor:
            rules[subgraph.preprocessor.deployment_name] = scaling.stage_rules(
                settings, settings.target_prompts
            )
        if subgraph.postprocessor:
            rules[subgraph.postprocessor.deployment_name] = scaling.stage_rules(
                settings, settings.target_streams
            )
    return rules


def _held(rules: ScalingRules, count: int) -> ScalingRules:
    return rules._replace(min_replicas=count, max_replicas=count)
