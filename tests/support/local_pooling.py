"""An embedder or a reranker in one process, with neither Ray nor MPI."""

import contextlib

from stopline.app.graph.preflight import preflight
from stopline.app.graph.settings import Settings
from tests.support.local import LocalService


def local_pooler(model, **settings):
    """`with local_pooler(folder) as service:`, inside a running event loop."""
    (checked,) = preflight(Settings.parse({"model": str(model), "device": "cpu", **settings}))
    return contextlib.closing(LocalService(*checked))
