"""The whole pipeline in one process, with the real channel but neither Ray nor MPI."""

import asyncio
import collections
import contextlib
import functools

from stopline.app.graph.settings import Settings
from stopline.app.ingress.request.pipeline import Pipeline, Stages
from stopline.app.ingress.request.remote import RemotePostprocessor, RemotePreprocessor
from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.engine.replica import Replica
from stopline.deployments.engine.simulated.backend import SimulatedBackend
from stopline.deployments.messages import Job, Options, carry
from stopline.deployments.messages.config import (
    Limits,
    ModelConfig,
    RecoveryConfig,
    RoutingConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.model.info import inspect_model
from stopline.deployments.model.tokenizer.vocabulary import load_vocabulary
from stopline.deployments.observability.tracing import make_tracer
from stopline.deployments.postprocess.answers.planner import Planner
from stopline.deployments.postprocess.answers.pooling import PoolingOutputs
from stopline.deployments.postprocess.groups.engines import Engines
from stopline.deployments.postprocess.stage import PostprocessStage
from stopline.deployments.preprocess.stage import load_stage
from tests.support.local_group import LocalGroup
from tests.support.local_stage import LocalStage


class RecordingMeter:
    def __init__(self):
        self.values = collections.defaultdict(list)

    def record(self, metric, value=1, model=None, **labels):
        self.values[(metric, *labels.values()) if labels else metric].append(value)


def _returning(value):
    return functools.partial(asyncio.sleep, 0, value)


class LocalService:
    """A `Pipeline` on a real backend. `group` is its engine, and `meter` has its metrics."""

    def __init__(self, settings, info):
        self.settings, self._info, self.meter = settings, info, RecordingMeter()
        model, stops = settings.part(ModelConfig), settings.part(StopConfig)
        self._preprocessor = load_stage(model, info, stops, settings.part(Limits))
        generates = info.task == "generate"
        plan = Planner(load_vocabulary(model), stops).plan if generates else PoolingOutputs
        tracer = make_tracer(settings.part(TracingConfig), settings.model_names[0])
        self.stages = stages = [LocalStage(name) for name in ("Preprocessor", "Postprocessor", "Engine")]
        self.preprocessors, self.postprocessors, self.engines = stages
        self.routed = engines = Engines(self.engines.pool, settings.part(RoutingConfig), tracer)
        self.postprocessor = PostprocessStage(plan, engines, settings.part(RecoveryConfig), self.meter)
        self.preprocessors.add(self._preprocessor.handlers())
        self.postprocessors.add(self.postprocessor.handlers())
        self.place(settings.placement if generates else "colocated")
        try:
            self._start_engine("first weights")
        except BaseException:
            self._close_stages()
            raise

    def place(self, placement):
        text_stages = self._preprocessor, self.postprocessor
        if placement == "split":
            text_stages = (
                RemotePreprocessor(self.preprocessors.pool),
                RemotePostprocessor(self.postprocessors.pool),
            )
        stages = Stages(*text_stages, _returning(True), lambda: asyncio.sleep(0, self.group.max_seq_len))
        self._service = Pipeline(self.settings, self._info, stages, Ledger(self.settings, self.meter))

    def __getattr__(self, name):
        return getattr(self._service, name)

    def break_engine(self, next_weights="first weights"):
        """Fails the group's open calls, and puts a fresh group in its place."""
        broken = self.replica
        self.engines.servers[-1].leave()
        self.group.close()
        self._start_engine(next_weights)
        broken.on_broken("a test broke it")

    def close(self):
        self.group.close()
        self._close_stages()

    def _close_stages(self):
        for stage in self.stages:
            stage.close()

    def _start_engine(self, weights):
        info, model, engine = self._info, self.settings.part(ModelConfig), self.settings.backend_part()
        spec = GroupSpec(
            model=model, engine=engine, max_seq_len=info.max_seq_len, vocab_size=info.vocab_size, link_path=""
        )
        backend = _open_backend(spec)
        self.replica = Replica(info.identity, weights, self.meter, lambda: None, engine)
        self.replica.group = self.group = LocalGroup(backend, self.replica.on_step)
        self.engines.add(self.replica.handlers())


def _open_backend(spec):
    if spec.engine.engine == "pooling":
        from stopline.deployments.engine.pooling.backend import PoolingBackend

        return PoolingBackend(spec)
    if spec.engine.engine == "simulated":
        return SimulatedBackend(spec)
    from stopline.deployments.engine.pytorch.backend import open_backend
    from stopline.deployments.engine.pytorch.runner import load_model

    return open_backend(load_model(spec), spec)


def local_service(model, **settings):
    """`with local_service(folder, max_n=2) as service:`, inside a running event loop."""
    chosen = {
        "model": str(model),
        "engine": "pytorch",
        "device": "cpu",
        "kv_cache_memory": "64MiB",
        **settings,
    }
    settings = Settings.parse(chosen)
    return contextlib.closing(LocalService(settings, inspect_model(settings.part(ModelConfig))))


class _ScriptedStages:
    def __init__(self, scripted):
        self._scripted = scripted
        self.tokenize = scripted.tokenize

    async def prepare(self, request):
        return Job(model_identity="", prompts=[], **carry(Options, request))

    async def answer(self, job, emit, on_made, progress):
        async for delta in self._scripted.generate(job):
            emit(delta)


def scripted_pipeline(scripted, ledger):
    """A real `Pipeline`, whose answers are those of a `ScriptedService`. That gets jobs with no prompts."""
    stages = _ScriptedStages(scripted)
    return Pipeline(
        scripted.settings, scripted.model, Stages(stages, stages, scripted.is_ready, _returning(None)), ledger
    )
