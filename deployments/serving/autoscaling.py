"""The stages' autoscaling policy. It only relays: the scalers are in the coordinator, where rules can change.

Serve's controller gets this module by value, so it imports nothing of ours, and it must never wait.
"""

import math
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

NAMESPACE = "stopline"
PART_OF = "~"  # in the name of an application that a change has added to the one named before it
# In `policy_kwargs`, unless a Serve config has replaced our `autoscaling_config`.
BUILD, MAX_REPLICAS = "build", "stopline_max_replicas"

_ASK_EVERY_S = 1.0
_STALE_S = 5.0


def name_coordinator(application: str) -> str:
    return f"coordinator of {application.partition(PART_OF)[0]}"


def scale_by_load(context: "AutoscalingContext") -> tuple[int, dict[str, Any]]:
    """The scaler's latest answer, or the present count while there is none to it."""
    state, now, count = dict(context.policy_state), time.monotonic(), context.target_num_replicas
    _keep_count_at_redeploy()
    asked_at, asked_of, answer = state.get("question", (-math.inf, None, None))
    try:
        if answer is not None and answer.done():
            state["question"] = asked_at, asked_of, None
            state["decision"] = asked_at, asked_of, answer.result()
        elif now - asked_at >= (_ASK_EVERY_S if answer is None else _STALE_S):
            state["question"] = now, count, None
            state["question"] = now, count, _ask(context, state)
    except Exception:  # the coordinator is away, which must not stop the controller's loop
        state.pop("coordinator", None)
    asked_at, asked_of, wanted = state.get("decision", (-math.inf, None, None))
    return wanted if asked_of == count and now - asked_at < _STALE_S else count, state


def _keep_count_at_redeploy() -> None:
    """Reaches past Serve's public API, in the controller. It changes nothing for others' deployments.

    Serve goes back to `initial_replicas` at every redeploy, and stops the other replicas before it asks the
    policy. But without that, and with a `min_replicas` of 0, it calls a first deploy done with no replica.
    """
    from ray.serve._private import autoscaling_state

    kind: Any = autoscaling_state.DeploymentAutoscalingState  # a config's redeploy makes new instances
    if hasattr(register := kind.register, "keeps_count"):
        return

    def register_keeping_count(self: Any, info: Any, count: int) -> int:
        initial = register(self, info, count)
        most = info.deployment_config.autoscaling_config.policy.policy_kwargs.get(MAX_REPLICAS, 0)
        return int(max(initial, min(count, most)))

    kind.register = register_keeping_count
    kind.register.keeps_count = True


def _ask(context: "AutoscalingContext", state: dict[str, Any]) -> Any:
    import ray

    config: Any = context.config
    if "coordinator" not in state:
        state["coordinator"] = ray.get_actor(name_coordinator(context.app_name or ""), NAMESPACE)
    # A config's own numbers are `ScalingRules` with no delays, which Serve adds.
    own = config.min_replicas, config.max_replicas, config.get_target_ongoing_requests(), 0, 0
    rules = config.policy.policy_kwargs.get(BUILD, own)
    counts = context.current_num_replicas, context.target_num_replicas, float(context.total_queued_requests)
    return state["coordinator"].scale.remote(context.deployment_name, rules, counts).future()
