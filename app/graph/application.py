"""The Serve graph."""

import logging
import secrets
from collections.abc import Mapping
from typing import Any

from ray.serve import Application

from stopline.app.graph import scaling
from stopline.app.graph.preflight import check_keys, preflight
from stopline.app.graph.settings import Settings
from stopline.app.graph.stages import bind_model, in_graph
from stopline.app.ingress.deployment import Ingress
from stopline.app.ingress.service import CheckedModel, FailedModel
from stopline.deployments.messages.errors import StartupError

logger = logging.getLogger("ray.serve")


def build(args: Mapping[str, Any]) -> Application:
    try:
        settings = Settings.parse(args)
        check_keys(settings)
        models = preflight(settings)
    except StartupError as error:
        raise StartupError(f"stopline: {error}") from None
    for model in models:
        own = model.settings
        if isinstance(model, FailedModel):
            logger.error("Not serving %s: %s", own.model_names[0], model.reason)
        else:
            logger.info("Serving %s with the %s engine on %s.", own.model, own.engine, own.device)
    return bind(settings, models)


def bind(settings: Settings, models: list[CheckedModel | FailedModel]) -> Application:
    build = secrets.token_hex(3)
    subgraphs = [
        bind_model(model, build, in_graph, has_suffix=bool(settings.models), is_alone=len(models) == 1)
        if isinstance(model, CheckedModel)
        else model
        for model in models
    ]
    options = scaling.in_build(scaling.ingress_options(settings), build)
    return Ingress.options(**options).bind(build, settings, subgraphs)
