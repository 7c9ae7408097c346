"""Gives the coordinator each deployment's scaling rules, and again whenever it may have restarted."""

import asyncio
import contextlib

from stopline.app.graph import scaling
from stopline.app.graph.settings import Settings
from stopline.app.ingress.connect import Subgraph
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.serving.coordinator import call_coordinator

_REPEAT_EVERY_S = 5.0


async def publish_rules(build: str, ingress: str, settings: Settings, models: list[Subgraph]) -> None:
    rules = {ingress: scaling.stage_rules(settings, settings.target_streams)}
    for model in models:
        own = model.settings
        rules[model.engine.deployment_name] = ScalingRules.of(own)
        if model.preprocessor is not None:
            rules[model.preprocessor.deployment_name] = scaling.stage_rules(own, own.target_prompts)
        if model.postprocessor is not None:
            rules[model.postprocessor.deployment_name] = scaling.stage_rules(own, own.target_streams)
    while True:
        with contextlib.suppress(ServingError):
            await call_coordinator("set_scaling_rules", build, rules)
        await asyncio.sleep(_REPEAT_EVERY_S)
