"""The Serve graph."""

import hashlib
import logging
import re
import secrets
from collections.abc import Mapping
from typing import Any

from ray.serve import Application

from stopline.app.graph import scaling
from stopline.app.graph.preflight import check_keys, preflight
from stopline.app.graph.settings import Settings
from stopline.app.ingress.connect import Subgraph
from stopline.app.ingress.deployment import Ingress
from stopline.app.ingress.service import CheckedModel, FailedModel
from stopline.deployments.engine.deployment import Engine
from stopline.deployments.messages.config import (
    Limits,
    ModelConfig,
    RecoveryConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.pin import reading_pinned
from stopline.deployments.model.tokenizer.vocabulary import load_vocabulary
from stopline.deployments.postprocess.deployment import Postprocessor
from stopline.deployments.preprocess.deployment import Preprocessor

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
        _bind_model(
            model, build, _suffix(model.settings) if settings.models else "", is_alone=len(models) == 1
        )
        if isinstance(model, CheckedModel)
        else model
        for model in models
    ]
    return Ingress.options(**scaling.in_build(scaling.ingress_options(settings), build)).bind(
        build, settings, subgraphs
    )


def _bind_model(checked: CheckedModel, build: str, suffix: str, *, is_alone: bool) -> Subgraph:
    settings, info = checked
    model, stops, name = settings.part(ModelConfig), settings.part(StopConfig), settings.model_names[0]
    engine = Engine.options(
        name=f"Engine{suffix}", **scaling.in_build(scaling.engine_options(settings), build)
    ).bind(name, model, settings.backend_part(), info, is_alone)
    # Handed this, a postprocessor starts without importing transformers.
    with reading_pinned(info):
        vocabulary = load_vocabulary(model) if info.task == "generate" else None
    if settings.placement == "colocated":
        return Subgraph(settings, info, engine, vocabulary=vocabulary)
    preprocessor = Preprocessor.options(
        name=f"Preprocessor{suffix}", **scaling.in_build(scaling.preprocessor_options(settings), build)
    ).bind(model, info, stops, settings.part(Limits), name, is_alone)
    if vocabulary is None:
        return Subgraph(settings, info, engine, preprocessor)
    postprocessor = Postprocessor.options(
        name=f"Postprocessor{suffix}", **scaling.in_build(scaling.postprocessor_options(settings), build)
    ).bind(engine, name, vocabulary, stops, settings.part(RecoveryConfig), settings.part(TracingConfig))
    return Subgraph(settings, info, engine, preprocessor, postprocessor)


def _suffix(settings: Settings) -> str:
    """From the model's name alone, so that a deployment keeps its name while the list around it changes."""
    name = settings.model_names[0]
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-48:]
    return f"_{plain}" if plain == name else f"_{plain}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
