"""The Serve graph."""

import logging
from collections.abc import Mapping
from typing import Any

from ray.serve import Application

from stopline.app.graph import scaling
from stopline.app.graph.preflight import preflight
from stopline.app.graph.settings import Settings
from stopline.app.ingress.deployment import Ingress
from stopline.deployments.config import Limits, ModelConfig, RecoveryConfig, StopConfig
from stopline.deployments.engine.deployment import Engine
from stopline.deployments.errors import StartupError
from stopline.deployments.messages import ModelInfo
from stopline.deployments.model.vocabulary import load_vocabulary
from stopline.deployments.postprocess.deployment import Postprocessor
from stopline.deployments.preprocess.deployment import Preprocessor

logger = logging.getLogger("ray.serve")


class BuildError(StartupError, SystemExit):
    """An ordinary exception to those who catch it. Uncaught, it prints its one line and exits with 1."""

    def __init__(self, line: str) -> None:
        super().__init__(line)
        self.code = line


def build(args: Mapping[str, Any]) -> Application:
    try:
        settings, info = preflight(Settings.parse(args))
    except StartupError as error:
        raise BuildError(f"stopline: {error}") from None
    logger.info("Serving %s with the %s engine on %s.", settings.model, settings.engine, settings.device)
    return bind(settings, info)


def bind(settings: Settings, info: ModelInfo) -> Application:
    model, stops = settings.part(ModelConfig), settings.part(StopConfig)
    engine = Engine.options(**scaling.engine_options(settings)).bind(model, settings.backend_part(), info)
    preprocessor = Preprocessor.options(**scaling.preprocessor_options(settings)).bind(
        model, info, stops, settings.part(Limits)
    )
    # Handed the byte table, a postprocessor starts without importing transformers.
    postprocessor = Postprocessor.options(**scaling.postprocessor_options(settings)).bind(
        engine, load_vocabulary(model), stops, settings.part(RecoveryConfig)
    )
    return Ingress.options(**scaling.ingress_options(settings)).bind(
        settings, info, preprocessor, postprocessor, engine
    )
