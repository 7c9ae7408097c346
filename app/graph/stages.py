"""The deployments of one model."""

import hashlib
import re
from typing import Any, Protocol

from stopline.app.graph import scaling
from stopline.app.graph.settings import Settings
from stopline.app.ingress.connect import Subgraph
from stopline.app.ingress.service import CheckedModel
from stopline.deployments.engine.backend import Role
from stopline.deployments.engine.deployment import Engine
from stopline.deployments.messages.config import (
    Limits,
    ModelConfig,
    RecoveryConfig,
    RoutingConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.model.files.pin import reading_pinned
from stopline.deployments.model.tokenizer.vocabulary import load_vocabulary
from stopline.deployments.postprocess.deployment import Postprocessor
from stopline.deployments.preprocess.deployment import Preprocessor


class Place(Protocol):
    def __call__(self, deployment: Any, name: str, options: scaling.Options, *args: Any) -> Any:
        """Returns its handle, or what Serve will turn into that."""


def in_graph(deployment: Any, name: str, options: scaling.Options, *args: Any) -> Any:
    return deployment.options(name=name, **options).bind(*args)


def bind_model(
    checked: CheckedModel, build: str, place: Place, *, has_suffix: bool, is_alone: bool
) -> Subgraph:
    settings, info = checked
    model, stops, name = settings.part(ModelConfig), settings.part(StopConfig), settings.model_names[0]
    suffix = _suffix(settings) if has_suffix else ""
    # Handed this, a postprocessor starts without importing transformers.
    with reading_pinned(info):
        vocabulary = load_vocabulary(model) if info.task == "generate" else None

    def place_groups(kind: str, own: Settings, role: Role, decoders: Any = None) -> Any:
        return place(
            *(Engine, f"{kind}{suffix}", scaling.in_build(scaling.engine_options(own), build)),
            *(name, model, own.backend_part(), info, is_alone, build, role, decoders),
        )

    readers = settings.for_prefill()
    engine = place_groups("Engine", settings, "decode" if readers else "mixed")
    prefill = place_groups("Prefill", readers, "prefill", engine) if readers else None
    if settings.placement == "colocated":
        return Subgraph(settings, info, engine, vocabulary=vocabulary, prefill=prefill)
    preprocessor = place(
        *(
            Preprocessor,
            f"Preprocessor{suffix}",
            scaling.in_build(scaling.preprocessor_options(settings), build),
        ),
        *(model, info, stops, settings.part(Limits), name, is_alone, build),
    )
    if vocabulary is None:
        return Subgraph(settings, info, engine, preprocessor)
    postprocessor = place(
        *(
            Postprocessor,
            f"Postprocessor{suffix}",
            scaling.in_build(scaling.postprocessor_options(settings), build),
        ),
        *(
            engine,
            name,
            vocabulary,
            stops,
            settings.part(RecoveryConfig),
            settings.part(TracingConfig),
            settings.part(RoutingConfig),
            prefill,
            build,
        ),
    )
    return Subgraph(settings, info, engine, preprocessor, postprocessor, prefill=prefill)


def _suffix(settings: Settings) -> str:
    """From the model's name alone, so that a deployment keeps its name while the list around it changes."""
    name = settings.model_names[0]
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-48:]
    return f"_{plain}" if plain == name else f"_{plain}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
