"""Ray's own `serve run` with the example config, on a machine that has an interface besides loopback."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import namespaces
from tests.support.api import events
from tests.support.cluster import DEFAULTS
from tests.support.processes import is_alive
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[3]
URL = "http://127.0.0.1:8000"
GRPC_CLIENT = """
import grpc
live = grpc.insecure_channel("127.0.0.1:8001").unary_unary("/inference.GRPCInferenceService/ServerLive")
print(live(b"").hex(), live.future(bytes(2**20 + 1)).details())
"""
HANDLE_CLIENT = """
import ray
from ray import serve
ray.init("auto")
llm = serve.get_app_handle("default")
print(llm.generate.remote({"prompt": "6", "temperature": 0, "max_tokens": 2}).result())
"""


def output_of(host, *command):
    return host.start(*command, stdout=subprocess.PIPE).communicate(timeout=120)[0]


def command_line(folder, model):
    config = yaml.safe_load((ROOT / "docs/examples/serve.yaml").read_text())
    args = {"model": str(model), "placement": "colocated", "max_body_size": "1MiB"}
    config["applications"][0]["args"] |= DEFAULTS | args
    del config["http_options"]["host"]  # Serve's own default is every interface
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return ["serve", "run", folder / "config.yaml"]


@pytest.fixture(scope="module")
def host(tmp_path_factory, reciter):
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("serve-run")
    # An install puts stopline.pth where Python reads it.
    startup = f"import site, tests.support.site.sitecustomize; site.addsitedir({str(ROOT)!r})"
    (folder / "sitecustomize.py").write_text(startup)
    (folder / ".cache").symlink_to(Path.home() / ".cache")
    environment = {
        "HOME": str(folder),  # Ray keeps a token there
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # as on Linux by default
    }
    with namespaces.two_hosts(environment) as (host, other):
        host.run("ip", "route", "add", "default", "via", other.address)  # Ray takes this route's address
        host.server = host.start(*command_line(folder, reciter))
        ready = ["curl", "--silent", "--write-out", "%{http_code}", f"{URL}/v2/health/ready"]
        wait_for(lambda: host.server.poll() is not None or output_of(host, *ready).endswith("200"), 240)
        yield host


def test_nothing_listens_beyond_loopback(host):
    sockets = [line.split() for line in output_of(host, "ss", "-Hlntup").splitlines()]
    assert {"8000", "8001", "8265"} < {each[4].rpartition(":")[2] for each in sockets}
    for each in sockets:
        address = each[4].rpartition(":")[0].strip("[]").removeprefix("::ffff:")
        assert address != "*" and ipaddress.ip_address(address).is_loopback, each


def test_the_proxy_refuses_a_grpc_message_beyond_max_body_size(host):
    assert output_of(host, sys.executable, "-c", GRPC_CLIENT).startswith(
        "0801 SERVER: Received message larger"
    )


def test_an_odd_request_id_is_replaced(host):
    head = output_of(host, "curl", "--silent", "--include", "-H", "X-Request-Id: an odd one", f"{URL}/health")
    assert "x-request-id" in head.lower()
    assert "odd" not in head


def test_another_process_of_the_machine_calls_by_handle(host):
    assert "'text': ' tick tock'" in output_of(host, sys.executable, "-c", HANDLE_CLIENT)


def test_a_stop_lets_a_stream_finish(host):
    family = psutil.Process(host.server.pid).children(recursive=True)
    body = json.dumps({"prompt": "6", "temperature": 0, "max_tokens": 1500, "stream": True})
    client = host.start("curl", "-sN", f"{URL}/v1/completions", "-d", body, stdout=subprocess.PIPE)
    first = client.stdout.readline()
    host.server.send_signal(signal.SIGTERM)
    choices = [event["choices"][0] for event in events(first + client.stdout.read())]
    assert "".join(choice["text"] for choice in choices) == " tick tock" * 750
    assert (client.wait(), host.server.wait(60)) == (0, 0)
    wait_for(lambda: not any(map(is_alive, family)), 30, "Ray's end")
