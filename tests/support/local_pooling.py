"""An embedder or a reranker in one process, with neither Ray nor MPI."""

import asyncio
import contextlib
import functools

from stopline.app.graph.preflight import preflight
from stopline.app.graph.settings import Settings
from stopline.app.ingress.assembly import assemble
from stopline.app.ingress.pooling import Dispatcher
from stopline.app.ingress.tenants import Ledger
from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.engine.pooling.backend import PoolingBackend
from stopline.deployments.engine.pooling.replica import PoolingReplica
from stopline.deployments.messages.config import Limits, ModelConfig, RecoveryConfig, StopConfig
from stopline.deployments.preprocess.stage import PreprocessStage, make_preparer
from tests.support.local import LocalGroup, RecordingMeter


class LocalPooler:
    """A `Service` on the real pooling backend. `group` is its engine, and `meter` has its metrics."""

    def __init__(self, settings):
        ((settings, info),) = preflight(settings)
        self.meter, part = RecordingMeter(), settings.part
        stage = PreprocessStage(make_preparer(part(ModelConfig), info, part(StopConfig), part(Limits)))
        dispatcher = Dispatcher(lambda job: self.replica.pool(job), part(RecoveryConfig), self.meter)
        is_ready, ledger = functools.partial(asyncio.sleep, 0, True), Ledger(settings, self.meter)
        self._service = assemble(settings, info, stage, dispatcher, is_ready, ledger)
        self._spec = GroupSpec(
            model=part(ModelConfig),
            engine=settings.backend_part(),
            max_seq_len=info.max_seq_len,
            link_path="",
        )
        self._start_engine()

    def __getattr__(self, name):
        return getattr(self._service, name)

    def break_engine(self):
        """Fails the group's open calls, and puts a fresh group in its place."""
        broken = self.replica
        self.group.close()
        self._start_engine()
        broken.on_broken("a test broke it")

    def close(self):
        self.group.close()

    def _start_engine(self):
        self.replica = PoolingReplica(self.model.identity, self.meter, lambda: None)
        self.replica.group = self.group = LocalGroup(PoolingBackend(self._spec), self.replica.on_step)


def local_pooler(model, **settings):
    """`with local_pooler(folder) as service:`, inside a running event loop."""
    return contextlib.closing(LocalPooler(Settings.parse({"model": str(model), "device": "cpu", **settings})))
