"""The Serve graph."""

import logging
from collections.abc import Mapping
from typing import Any

from ray.serve import Application

from app import scaling
from app.ingress import Ingress
from app.preflight import preflight
from app.settings import Settings
from deployments.config import EngineConfig, Limits, ModelConfig, RecoveryConfig, StopConfig
from deployments.engine.deployment import Engine
from deployments.errors import StartupError
from deployments.messages import ModelInfo
from deployments.model.vocabulary import load_vocabulary
from deployments.postprocess.deployment import Postprocessor
from deployments.preprocess.deployment import Preprocessor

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
    engine = Engine.options(**scaling.engine_options(settings)).bind(model, settings.part(EngineConfig), info)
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
