"""The stages' autoscaling policy. It only relays: the scalers are in the coordinator, where rules can change.

Serve's controller gets this module by value, so it imports nothing of ours, and it must never wait.
"""

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

NAMESPACE = "stopline"
PART_OF = "~"  # in the name of an application that a change has added to the one named before it
BUILD = "build"  # in `policy_kwargs`, unless a Serve config has replaced our `autoscaling_config`

_ASK_EVERY_S = 1.0
_STALE_S = 5.0


def name_coordinator(application: str) -> str:
    return f"coordinator of {application.partition(PART_OF)[0]}"


def scale_by_load(context: "AutoscalingContext") -> tuple[int, dict[str, Any]]:
    """The scaler's answer if there is a new one, or else the present count."""
    from ray.exceptions import RayError

    state, now, count = dict(context.policy_state), time.monotonic(), context.target_num_replicas
    waited_s = now - state.get("asked_at", now - _STALE_S)
    try:
        if (answer := state.get("answer")) is not None and (answer.done() or waited_s >= _STALE_S):
            del state["answer"]
            if waited_s < _STALE_S and state["asked_of"] == count:
                state["wanted"] = answer.result()
        elif answer is None and waited_s >= _ASK_EVERY_S:
            state.pop("wanted", None)
            state.update(asked_at=now, asked_of=count)
            state["answer"] = _ask(context, state)
    except (RayError, ValueError):  # the coordinator is away
        state.pop("coordinator", None)
    return state.pop("wanted", count), state


def _ask(context: "AutoscalingContext", state: dict[str, Any]) -> Any:
    import ray

    config: Any = context.config
    if "coordinator" not in state:
        state["coordinator"] = ray.get_actor(name_coordinator(context.app_name or ""), NAMESPACE)
    # A config's own numbers are `ScalingRules` with no delays, which Serve adds.
    rules = config.policy.policy_kwargs.get(BUILD) or (
        *(config.min_replicas, config.max_replicas, config.get_target_ongoing_requests()),
        *(0, config.look_back_period_s),
    )
    census = context.current_num_replicas, context.target_num_replicas, float(context.total_queued_requests)
    return state["coordinator"].scale.remote(context.deployment_name, rules, census).future()
