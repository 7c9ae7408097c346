"""Each stage's Serve options. Serve's defaults suit short calls, so all that matter are set here."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from stopline.app.api.http.keys import KEY_EXPECTED_VARIABLE
from stopline.app.graph.settings import API_KEY_VARIABLE, MAX_CALL_BYTES, Settings
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.observability.json_log import DIRECTORY_VARIABLE
from stopline.deployments.serving.autoscaling import BUILD, MAX_REPLICAS, scale_by_load

Options = dict[str, Any]

_REPLICA_ENVIRONMENT = {
    # No stage blocks its event loop, so Serve's extra threads would only add a hop to each call and token.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(MAX_CALL_BYTES),
}

# Ray leaves a bundle that reserves nothing out of its placement group.
_TOKEN_CPUS = 0.001
_UNBOUNDED = 10_000


def stage_rules(settings: Settings, target: float) -> ScalingRules:
    """Of the ingress, a preprocessor or a postprocessor."""
    replicas = settings.min_stage_replicas, settings.max_stage_replicas
    return ScalingRules(*replicas, target, settings.upscale_delay_s, settings.downscale_delay_s)


def in_build(options: Options, build: str) -> Options:
    """Has the deployment follow the rules that the coordinator is given for `build`."""
    options = deepcopy(options)
    options["autoscaling_config"]["policy"]["policy_kwargs"][BUILD] = build
    return options


def ingress_options(settings: Settings) -> Options:
    # The ingress turns away what is beyond `max_open_requests` itself, in each API's own shape. The
    # headroom lets those requests, and health checks, reach it.
    max_open = sum(entry.max_open_requests for entry in settings.entries())
    options = _stage_options(settings)
    if API_KEY_VARIABLE in os.environ:
        options["ray_actor_options"]["runtime_env"]["env_vars"][KEY_EXPECTED_VARIABLE] = "1"
    return {**options, "max_ongoing_requests": max_open * 2 + 64, "max_queued_requests": max_open}


def preprocessor_options(settings: Settings) -> Options:
    return _stage_options(settings)


def postprocessor_options(settings: Settings) -> Options:
    return _stage_options(settings)


def engine_options(settings: Settings) -> Options:
    ranks_per_node = settings.ranks_per_node or settings.num_ranks
    num_nodes = settings.num_ranks // ranks_per_node
    cpus = settings.cpus_per_rank * ranks_per_node
    gpus = ranks_per_node if settings.device == "cuda" else 0
    options = _options(
        settings,
        replicas=ScalingRules.of(settings)[:2],
        resources={"num_cpus": cpus, "num_gpus": gpus, "resources": settings.engine_resources},
    )
    if num_nodes > 1:
        bundle = {
            "CPU": max(cpus, _TOKEN_CPUS),
            **({"GPU": gpus} if gpus else {}),
            **settings.engine_resources,
        }
        options |= {
            "placement_group_bundles": [bundle] * num_nodes,
            "placement_group_strategy": "STRICT_SPREAD",
        }
    return options


def group_bundles(settings: Settings) -> list[dict[str, float]]:
    """What one group reserves on each of its nodes. Empty if it reserves nothing."""
    options = engine_options(settings)
    actor = options["ray_actor_options"]
    own = {"CPU": actor["num_cpus"], "GPU": actor["num_gpus"], **actor["resources"]}
    bundle = {name: amount for name, amount in own.items() if amount}
    bundles: list[dict[str, float]] = options.get("placement_group_bundles", [bundle] if bundle else [])
    return bundles


def _stage_options(settings: Settings) -> Options:
    resources = {"num_cpus": settings.stage_cpus, "resources": settings.stage_resources}
    return _options(settings, (settings.min_stage_replicas, settings.max_stage_replicas), resources)


def _options(settings: Settings, replicas: tuple[int, int], resources: Options) -> Options:
    fewest, most = replicas
    logs = settings.log_dir and str(Path(settings.log_dir).expanduser().resolve())
    variables = _REPLICA_ENVIRONMENT | ({DIRECTORY_VARIABLE: logs} if logs else {})
    return {
        # The scaler has the bounds and the delays, so that they can change in place. Serve must add none.
        "autoscaling_config": {
            "min_replicas": 0,
            "initial_replicas": fewest,
            "max_replicas": _UNBOUNDED,
            "upscale_delay_s": 0,
            "downscale_delay_s": 0,
            "look_back_period_s": 11,  # for requests that wait for a replica. Serve hears of them every 10 s
            "policy": {"policy_function": scale_by_load, "policy_kwargs": {MAX_REPLICAS: most}},
        },
        "ray_actor_options": {**resources, "runtime_env": {"env_vars": variables}},
        "graceful_shutdown_timeout_s": settings.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 2,
        "health_check_timeout_s": settings.health_check_timeout_s,
        # On one machine a failed start should be reported soon. A cluster may just have met a bad node.
        "max_constructor_retry_count": 20 if settings.wait_for_gpus else 2,
        # No access log, since each stage logs a line with our own request id.
        "logging_config": {"enable_access_log": False, "logs_dir": logs},
    }
