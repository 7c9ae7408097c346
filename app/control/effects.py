"""What it takes to change each setting of a running server."""

from typing import Any, Literal

from stopline.app.graph.settings import SERVER_WIDE, ScalingConfig, Settings
from stopline.deployments.engine.launchers import CONFIGS
from stopline.deployments.messages.config import Limits, ModelConfig, RecoveryConfig, RoutingConfig

Effect = Literal["live", "rolls", "restart"]

# They run code or open the disk, so only who starts the server chooses them, and no caller of a route.
OPERATORS_OWN = ("criteria", "rank_python", "weights_root", "trace_file")

LIVE = {
    *Limits.model_fields,
    *RecoveryConfig.model_fields,
    *RoutingConfig.model_fields,
    *("default_stop", "default_stop_regex", "default_stop_criteria"),
    *("models", "served_model_names", "triton_defaults", "log_prompts", "logprobs_mode"),
    *("max_open_requests", "prefill_replicas", "max_prefill_replicas"),
    *("min_replicas", "max_replicas", "min_stage_replicas", "max_stage_replicas"),
    *("target_requests", "target_streams", "target_prompts", "upscale_delay_s", "downscale_delay_s"),
}
# Serve holds these of the ingress, and changes them only in a deploy.
_INGRESS_OPTIONS = ("stage_cpus", "stage_resources", "drain_timeout_s", "health_check_timeout_s")
_OF_BACKENDS = {name for kind in CONFIGS.values() for name in kind.model_fields}
_OF_STAGES = {*ModelConfig.model_fields, *ScalingConfig.model_fields, *_OF_BACKENDS}


def live_values(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in LIVE}


def effect_of(name: str) -> Effect:
    """At the top level. In an entry of `models`, whatever is not live rolls that model."""
    if name in OPERATORS_OWN or name in _INGRESS_OPTIONS:
        return "restart"
    if name in LIVE:
        return "live"
    return "rolls" if name in _OF_STAGES and name not in SERVER_WIDE else "restart"
