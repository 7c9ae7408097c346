"""The whole pipeline in one process, with the real channel but neither Ray nor MPI."""

import asyncio
import collections
import contextlib
import functools
from types import SimpleNamespace

from stopline.app.graph.settings import Settings
from stopline.app.ingress.assembly import assemble
from stopline.app.ingress.relay import Relay
from stopline.app.ingress.tenants import Ledger
from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.engine.replica import Replica
from stopline.deployments.messages.config import (
    Limits,
    ModelConfig,
    RecoveryConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.model.info import inspect_model
from stopline.deployments.model.tokenizer.vocabulary import load_vocabulary
from stopline.deployments.observability.tracing import make_tracer, with_spans
from stopline.deployments.postprocess.planner import Planner
from stopline.deployments.postprocess.remote import RemotePostprocessor
from stopline.deployments.postprocess.stage import PostprocessStage
from stopline.deployments.preprocess.preparer import Preparer
from stopline.deployments.preprocess.stage import PreprocessStage
from tests.support.local_group import LocalGroup

HOST = "127.0.0.1"


class RecordingMeter:
    def __init__(self):
        self.values = collections.defaultdict(list)

    def record(self, metric, value=1, model=None, **labels):
        self.values[(metric, *labels.values()) if labels else metric].append(value)


class LocalService:
    """A `Service` on the real PyTorch backend. `group` is its engine, and `meter` has its metrics."""

    def __init__(self, settings):
        self._model_config = model = settings.part(ModelConfig)
        stops = settings.part(StopConfig)
        info = inspect_model(model)
        self.meter = RecordingMeter()
        preprocessor = PreprocessStage(Preparer(model, info, stops, settings.part(Limits)))
        planner = Planner(load_vocabulary(model), stops)
        engine = SimpleNamespace(generate=lambda *call: self.replica.generate(*call))
        tracer = make_tracer(settings.part(TracingConfig), settings.model_names[0])
        engine = with_spans(engine, tracer, generate="engine")
        recovery = settings.part(RecoveryConfig)
        self.postprocessor = PostprocessStage(planner, engine.generate, recovery, self.meter, HOST)
        self.remote = RemotePostprocessor(self.postprocessor)
        self.relay = Relay(lambda *call: self.remote.answer(*call), HOST)
        self.settings, self.model, self._preprocessor = settings, info, preprocessor
        self.place(settings.placement)
        self._start_engine("first weights")

    def place(self, placement):
        answerer = self.relay if placement == "split" else self.postprocessor
        is_ready, ledger = functools.partial(asyncio.sleep, 0, True), Ledger(self.settings, self.meter)
        self._service = assemble(self.settings, self.model, self._preprocessor, answerer, is_ready, ledger)

    def __getattr__(self, name):
        return getattr(self._service, name)

    def break_engine(self, next_weights="first weights"):
        """Fails the group's open calls, and puts a fresh group in its place."""
        broken = self.replica
        self.group.close()
        self._start_engine(next_weights)
        broken.on_broken("a test broke it")
        asyncio.get_running_loop().call_later(0.1, broken.close)

    def close(self):
        self.group.close()
        self.replica.close()
        self.postprocessor.close()
        self.remote.close()
        self.relay.close()

    def _start_engine(self, weights):
        from stopline.deployments.engine.pytorch.backend import open_backend
        from stopline.deployments.engine.pytorch.runner import load_model

        engine = self.settings.backend_part()
        spec = GroupSpec(
            model=self._model_config, engine=engine, max_seq_len=self.model.max_seq_len, link_path=""
        )
        self.replica = Replica(self.model.identity, weights, self.meter, lambda: None, engine.max_batch_size)
        self.replica.group = self.group = LocalGroup(
            open_backend(load_model(spec), spec), self.replica.on_step
        )


def local_service(model, **settings):
    """`with local_service(folder, max_n=2) as service:`, inside a running event loop."""
    chosen = {
        "model": str(model),
        "engine": "pytorch",
        "device": "cpu",
        "kv_cache_memory": "64MiB",
        **settings,
    }
    return contextlib.closing(LocalService(Settings.parse(chosen)))
