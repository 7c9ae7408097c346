"""The real graph on a Ray cluster that this process starts. Nothing in it reaches beyond loopback."""

import contextlib
import os
import socket
from unittest import mock

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from stopline.app.cli.local_ray import PROXY_DEFAULTS, no_cloud_lookup
from tests.support.waiting import wait_for

# Small enough to start quickly.
DEFAULTS = {"engine": "pytorch", "device": "cpu", "kv_cache_memory": "64MiB"}

ADMIN_KEY = "sk-admin"  # always sent, and ignored by a server that has no keys

# A kept connection may lead to a replica that a test has since ended.
_NO_REUSE = httpx.Limits(max_keepalive_connections=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


class Server:
    """Reads the metrics of the server that the client `http` calls."""

    def scrape(self):
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        return [sample for family in families for sample in family.samples]

    def samples(self, name, **labels):
        return [each for each in self.scrape() if each.name == name and labels.items() <= each.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))


class Cluster(Server):
    """`url`, the client `http` and `grpc_address` reach whatever was deployed last."""

    def __init__(self):
        self.http_port, self.grpc_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        self.http = httpx.Client(
            base_url=self.url, headers=bearer(ADMIN_KEY), timeout=180, trust_env=False, limits=_NO_REUSE
        )
        self._deployed = None

    def deploy(self, model=None, **settings):
        """Replaces what is deployed, unless it is just this, so that neighbouring tests share one start."""
        args = {**DEFAULTS, **({"model": str(model)} if model else {}), **settings}
        if args != self._deployed:
            self.clear()
            self._deployed = {}
            self.redeploy(**args)
        wait_for(lambda: self.http.get("/v2/health/ready").is_success, what="readiness")
        return self

    def redeploy(self, **changes):
        """Rolls new replicas in over the running ones, unless nothing changes."""
        from ray import serve

        from stopline import build

        args = self._deployed | changes
        if args != self._deployed:
            serve.run(build(args))
        self._deployed = args

    def clear(self):
        """Call this before deploying anything by hand."""
        from ray import serve

        self._deployed = None
        for name in serve.status().applications:
            serve.delete(name)

    @property
    def handle(self):
        from ray import serve

        return serve.get_app_handle("default")

    def replicas(self, stage):
        """The processes of a stage's running replicas."""
        pids = [replica["pid"] for replica in _list_replicas(stage) if replica["state"] == "RUNNING"]
        return [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]

    def count_replicas(self, stage):
        """In any state."""
        return len(_list_replicas(stage))


def _list_replicas(stage):
    from ray.serve.context import _get_global_client

    application = _get_global_client().get_serve_details()["applications"]["default"]
    return application["deployments"][stage]["replicas"]


@contextlib.contextmanager
def running_cluster(log_to_driver=True):
    import ray
    from ray import serve

    cluster = Cluster()
    with no_cloud_lookup() as variables:
        with mock.patch.dict(os.environ, PROXY_DEFAULTS | variables):
            ray.init(
                address="local",
                num_cpus=4,
                num_gpus=2,  # only a test that asks for CUDA is given them
                include_dashboard=False,
                log_to_driver=log_to_driver,
                object_store_memory=100 * 2**20,
            )
        try:
            serve.start(
                http_options={"host": "127.0.0.1", "port": cluster.http_port},
                grpc_options={
                    "port": cluster.grpc_port,
                    "grpc_servicer_functions": ["stopline.add_triton_servicer"],
                },
            )
            yield cluster
        finally:
            cluster.http.close()
            serve.shutdown()
            ray.shutdown()
