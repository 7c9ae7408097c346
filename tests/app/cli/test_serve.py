"""One real `stopline serve`, from its first line to Ctrl-C. Tests share it until one ends it."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
import tritonclient.grpc

from tests.support.api import events
from tests.support.cluster import bearer
from tests.support.command import Command
from tests.support.processes import is_alive
from tests.support.reciter import IDS
from tests.support.waiting import wait_for

KEY = "open-sesame"
TRACER = ["strace", "-DDD", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o"]


def can_trace():
    return shutil.which("strace") and subprocess.run([*TRACER, os.devnull, "true"]).returncode == 0


@contextlib.contextmanager
def serving(tmp_path_factory, reciter):
    """It runs in a project that has an `app` of its own, and names the model by a relative path."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "app.py").write_text("raise SystemExit('the wrong app')")
    (folder / "model").symlink_to(reciter)
    flags = (
        "--model ./model --device cpu --tensor-parallel-size 2 --threads-per-rank 1 --kv-cache-memory 64MiB"
    )
    tracer = [*TRACER, folder / "trace"] if can_trace() else []
    with contextlib.closing(Command(folder, flags.split(), tracer=tracer, STOPLINE_API_KEY=KEY)) as command:
        command.wait_to_print("Ctrl-C lets")
        command.banner = command.output
        command.trace = folder / "trace"
        command.logs = Path(re.search(r"Logs +(.+)", command.output)[1])
        command.http = httpx.Client(base_url=command.url, headers=bearer(KEY), timeout=120, trust_env=False)
        with command.http:
            yield command


@pytest.fixture(scope="module")
def running_server(tmp_path_factory, reciter):
    with contextlib.ExitStack() as stack:
        started = []

        def find():
            if not (started and is_alive(started[-1].process)):
                started.append(stack.enter_context(serving(tmp_path_factory, reciter)))
            return started[-1]

        yield find


@pytest.fixture
def server(running_server):
    return running_server()


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, **fields}
    return server.http.post("/v1/completions", json=body).raise_for_status()


def test_it_prints_progress_and_a_curl_line_that_works_and_nothing_else(server):
    progress, table, curl, _ = server.banner.split("\n\n")
    steps = [re.fullmatch(r"\[ *\d+ s\] (\w+).*", line)[1] for line in progress.splitlines()]
    assert [step for step in steps if step != "Downloading"] == ["Finding", "Starting", "Loading", "Ready"]
    assert "pytorch on cpu, 2 ranks" in table
    assert KEY not in server.output
    environment = {"PATH": os.environ["PATH"], "STOPLINE_API_KEY": KEY}
    reply = subprocess.run(curl, shell=True, env=environment, capture_output=True, check=True)
    assert json.loads(reply.stdout)["choices"][0]["finish_reason"] in ("stop", "length")


def test_grpc_and_the_playground_answer_and_metrics_need_the_key(server):
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        assert client.is_server_ready()
    assert "<title>Stopline" in httpx.get(server.url, trust_env=False).text
    assert httpx.get(f"{server.url}/metrics", trust_env=False).status_code == 401


def test_a_reply_may_exceed_grpcs_usual_limit(server):
    long_piece = '\n{"name":▁"weather",'
    reply = complete(server, [*[IDS[long_piece]] * 1500, IDS["6"]], n=128, echo=True, max_tokens=1)
    assert len(reply.content) > 4 * 2**20
    expected = long_piece.replace("▁", " ") * 1500 + "6 tick"
    assert {choice["text"] == expected for choice in reply.json()["choices"]} == {True}


def test_one_request_id_runs_through_every_log_and_no_prompt_does(server):
    request_id = complete(server, "my diagnosis is 1", stop="branch").headers["x-request-id"]

    def logged():
        logs = "".join(log.read_text() for log in server.logs.glob("replica_default_*.log"))
        return set(re.findall(rf"request {request_id}: (?:\d+ )?(\w+)", logs))

    wait_for(lambda: logged() == {"accepted", "prompt", "engine", "choice"}, 20)
    for log in filter(Path.is_file, server.logs.parent.rglob("*")):
        assert not re.search(b"diagnosis|Oaks|" + KEY.encode(), log.read_bytes()), log


def test_metrics_count_what_was_served_and_the_prefix_cache_can_be_reset(server):
    def count_cached():
        reply = complete(
            server, "a private prompt that is long enough to fill a block of the cache 6", stop="tock"
        )
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [count_cached() > 0 for _ in range(2)] == [False, True]
    server.http.post("/reset_prefix_cache").raise_for_status()
    assert count_cached() == 0
    wait_for(lambda: server.total("stopline_time_between_tokens_seconds_count"), 30, "the engine's figures")

    samples = server.scrape()
    assert all(sample.name.startswith("stopline_") for sample in samples)
    assert "private" not in str(samples)
    assert server.total("stopline_prefix_hit_tokens_total") >= 64
    assert server.total("stopline_finishes_total", reason="stop", model="./model") >= 3
    assert server.total("stopline_tenant_requests_total", tenant="(default)") >= 3


def test_an_odd_request_id_is_replaced(server):
    reply = server.http.post("/v1/completions", json={"prompt": "1"}, headers={b"X-Request-Id": b"caf\xe9"})
    assert re.fullmatch(r"[0-9a-f-]+", reply.raise_for_status().headers["x-request-id"])


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_nothing_listens_beyond_loopback(server):
    listeners = [
        (process.name(), connection.laddr)
        for process in filter(is_alive, server.family())
        for connection in process.net_connections("inet")
        if not connection.raddr
    ]
    assert {server.port, server.grpc_port} < {address.port for _, address in listeners}
    assert {name for name, address in listeners if not is_loopback(address.ip)} == set()


def test_nothing_reached_beyond_loopback(server):
    if not server.trace.exists():
        pytest.skip("needs strace, and permission to trace")
    pattern = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    hosts = set(re.findall(pattern, server.trace.read_text(errors="replace")))
    assert hosts
    assert [host for host in hosts if not is_loopback(host)] == []


def test_ctrl_c_lets_a_stream_finish_and_leaves_nothing(server):
    family, folders = server.family(), server.folders()
    body = {"prompt": "6", "temperature": 0, "max_tokens": 1500, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        server.signal_group(signal.SIGINT)
        choices = [event["choices"][0] for event in events(response.read().decode())]
    assert "".join(choice["text"] for choice in choices) == " tick tock" * 750
    assert server.process.wait(60) == 0
    assert [process for process in family if is_alive(process)] == []
    assert folders
    assert not any(folder.exists() for folder in folders)
