"""Puts a model's stages together, inside the accounts and the traces that every request passes through."""

from collections.abc import Awaitable, Callable

from stopline.app.graph.settings import Settings
from stopline.app.ingress.billing import BilledPostprocessor, BilledPreprocessor, CountingPostprocessor
from stopline.app.ingress.pipeline import Pipeline, Preprocessor
from stopline.app.ingress.pooling import Dispatcher, PoolingPipeline
from stopline.app.ingress.service import Service
from stopline.app.ingress.tenants import Ledger, TenantService
from stopline.app.ingress.tracing import TracedService
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import TracingConfig
from stopline.deployments.observability.tracing import make_tracer, with_spans


def assemble(
    settings: Settings,
    info: ModelInfo,
    preprocessor: Preprocessor,
    answerer: CountingPostprocessor | Dispatcher,
    is_ready: Callable[[], Awaitable[bool]],
    ledger: Ledger,
) -> Service:
    name = settings.model_names[0]
    tracer = make_tracer(settings.part(TracingConfig), name)
    preprocessor = BilledPreprocessor(with_spans(preprocessor, tracer, prepare="preprocess"), ledger, name)
    service: Service
    if isinstance(answerer, Dispatcher):
        dispatcher = with_spans(answerer, tracer, run="engine")
        service = PoolingPipeline(settings, info, preprocessor, dispatcher, is_ready)
    else:
        postprocessor = BilledPostprocessor(with_spans(answerer, tracer, answer="postprocess"), ledger, name)
        service = Pipeline(settings, info, preprocessor, postprocessor, is_ready)
    return TenantService(TracedService(service, tracer) if tracer else service, ledger)
