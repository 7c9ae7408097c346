"""One engine group across two Ray nodes, with token frames and a prefill group's KV crossing too."""

import json
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from stopline.app.api import handle
from stopline.app.api.registry import ModelRegistry
from stopline.app.cli.local_ray import no_cloud_lookup
from stopline.deployments.engine.mpi.worker import SPEC_VARIABLE
from tests.support.cluster import DEFAULTS
from tests.support.local import local_service
from tests.support.namespaces import two_hosts, why_unavailable
from tests.support.waiting import wait_for

ASKED = {"prompt": "Machine learning is", "max_tokens": 24, "ignore_eos": True, "temperature": 0}
ENDLESS = {"prompt": "Count: 1, 2,", "ignore_eos": True, "n": 16, "max_tokens": 2000}

pytestmark = [
    pytest.mark.skipif(bool(why_unavailable()), reason=why_unavailable() or ""),
    pytest.mark.timeout(600),
]


def serve_config(model, head, worker):
    def on(host):
        return {"ray_actor_options": {"num_cpus": 0, "resources": {f"node:{host.address}": 0.01}}}

    args = {
        **DEFAULTS,
        "model": str(model),
        "tensor_parallel_size": 2,
        "ranks_per_node": 1,
        "prefill_replicas": 1,
        "prefill_tensor_parallel_size": 1,
        "threads_per_rank": 1,
        "stage_wait_s": 5,
    }
    stages = [
        {"name": "Ingress", **on(head)},
        {"name": "Preprocessor", **on(head)},
        {"name": "Postprocessor", **on(worker)},
    ]
    return {
        "proxy_location": "HeadOnly",
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "applications": [{"import_path": "app:build", "args": args, "deployments": stages}],
    }


@pytest.fixture(scope="module")
def nodes(pytestconfig, babbler):
    with no_cloud_lookup() as variables, tempfile.TemporaryDirectory() as folder:
        environment = {
            **variables,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": folder,
            "RAY_health_check_period_ms": "1000",  # a lost node is noticed in seconds, not a minute
            "RAY_health_check_timeout_ms": "4000",
            "RAY_health_check_failure_threshold": "3",
            "PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), os.environ["PYTHONPATH"]]),
            "HF_HUB_OFFLINE": "1",
        }
        with two_hosts(environment) as (head, worker):
            small = ["--num-cpus=2", f"--object-store-memory={100 * 2**20}", "--disable-usage-stats"]
            head.run(
                "ray",
                "start",
                "--head",
                f"--node-ip-address={head.address}",
                "--include-dashboard=false",
                *small,
            )
            worker.run(
                "ray",
                "start",
                f"--address={head.address}:6379",
                f"--node-ip-address={worker.address}",
                *small,
            )
            config = Path(folder, "serve.yaml")
            config.write_text(yaml.safe_dump(serve_config(babbler, head, worker)))
            head.start("serve", "run", f"--address={head.address}:6379", str(config))
            wait_for(lambda: count_serving_groups(head) == 2, 400, "both groups")
            yield head, worker


def count_serving_groups(host):
    asking = ["curl", "--silent", "--fail", "--max-time", "5", "127.0.0.1:8000/admin/status"]
    status = json.loads(host.start(*asking, stdout=subprocess.PIPE).communicate()[0] or '{"models": []}')
    return sum(group["state"] == "serving" for model in status["models"] for group in model["groups"])


def ask(host, body):
    url = "127.0.0.1:8000/v1/completions"
    return host.start("curl", "-sN", "--max-time", "200", url, "-d", json.dumps(body), stdout=subprocess.PIPE)


def events(lines):
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


def group_on(host):
    """The decoding group's ranks, `mpirun` and their watchdogs."""
    ours = (p for p in host.processes() if p.cmdline()[-2:] == ["-m", "stopline.deployments.engine.pytorch"])
    return [p for p in ours if '"role":"prefill"' not in p.environ().get(SPEC_VARIABLE, "")]


def rank_on(host):
    [rank] = (p for p in group_on(host) if p.cmdline()[1:3] == ["-m", "mpi4py"])
    return rank


async def test_ranks_on_both_nodes_fetch_a_prompt_from_one(nodes, babbler):
    asked = {**ASKED, "prompt": "Machine learning is " * 100}
    with local_service(babbler) as service:
        expected = (await handle.generate(ModelRegistry.of(service), asked))["text"]
    [choice] = json.load(ask(nodes[0], {**asked, "explain": True}).stdout)["choices"]
    assert (choice["text"], choice["explanation"]["prompt_source"]) == (expected, "prefill")
    assert choice["explanation"]["fetched_tokens"] > 250


async def test_the_output_equals_one_nodes(nodes, babbler):
    head, worker = nodes
    with local_service(babbler) as service:
        expected = (await handle.generate(ModelRegistry.of(service), ASKED))["text"]

    streamed = events(ask(head, {**ASKED, "stream": True}).stdout)
    assert "".join(event["choices"][0]["text"] for event in streamed) == expected
    assert json.load(ask(head, ASKED).stdout)["choices"][0]["text"] == expected
    assert {rank_on(host).environ()["OMPI_COMM_WORLD_RANK"] for host in (head, worker)} == {"0", "1"}


def test_cutting_the_link_leaves_no_request_hanging(nodes):
    head, worker = nodes
    whole, stream = ask(head, ENDLESS), ask(head, {**ENDLESS, "stream": True})
    assert all(stream.stdout.readline() for _ in range(10))

    worker.run("ip", "link", "set", "wire", "down")
    for host in (head, worker):
        rank_on(host).suspend()  # each would spin on a core, waiting for the other

    assert "error" in events(stream.stdout)[-1]
    assert stream.wait() == 18, "curl's word for a broken reply"
    assert "error" in json.load(whole.stdout)
    wait_for(lambda: not group_on(head), 120, "the group to be torn down")
