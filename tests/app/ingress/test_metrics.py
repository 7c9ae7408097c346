import asyncio
import re
import socket

from prometheus_client.parser import text_string_to_metric_families

from stopline.app.ingress import metrics
from tests.support.cluster import free_port
from tests.support.doc_pages import ROOT

PAGE = """\
# TYPE ray_node_cpu_count gauge
ray_node_cpu_count{ip="127.0.0.1"} 2.0
# TYPE ray_stopline_finishes_total counter
ray_stopline_finishes_total{WorkerId="w",application="ours",reason="stop",replica="REPLICA"} 3.0
ray_stopline_finishes_total{WorkerId="x",application="theirs",reason="stop",replica="other"} 9.0
# TYPE ray_stopline_finishes gauge
ray_stopline_finishes{WorkerId="w",application="ours",reason="stop",replica="REPLICA"} 3.0
# TYPE ray_stopline_queue_time_seconds histogram
ray_stopline_queue_time_seconds_bucket{application="ours",le="+Inf",replica="REPLICA"} 2.0
ray_stopline_queue_time_seconds_sum{application="ours",replica="REPLICA"} 0.5
"""


def test_nodes_are_merged_under_our_names_for_one_application():
    text = metrics.render([PAGE.replace("REPLICA", name) for name in "ab"], "ours").decode()
    parsed = list(text_string_to_metric_families(text))
    assert [(family.name, family.type) for family in parsed] == [(m.name, m.kind) for m in metrics.DECLARED]
    assert [line for line in text.splitlines() if line.startswith("stopline_finishes")] == [
        'stopline_finishes_total{reason="stop",replica="a"} 3.0',
        'stopline_finishes_total{reason="stop",replica="b"} 3.0',
    ]
    assert 'stopline_queue_time_seconds_bucket{le="+Inf",replica="b"} 2.0' in text
    assert "stopline_preemptions_total 0.0" in text
    assert "ray_" not in text


def test_the_dashboard_uses_no_histograms_sum_since_ray_only_estimates_it():
    assert not re.findall(r"stopline_\w+_sum\b", (ROOT / "docs/examples/grafana.json").read_text())


async def test_dead_and_frozen_nodes_are_left_out(monkeypatch):
    async def answer(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        status = b"200 OK" if b"Bearer token" in request else b"401 Unauthorized"
        writer.write(b"HTTP/1.1 %b\r\nContent-Length: 4\r\n\r\npage" % status)
        writer.close()

    monkeypatch.setattr(metrics, "NODE_TIMEOUT_S", 1)
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as healthy:
        with socket.create_server(("127.0.0.1", 0)) as frozen:
            ports = [frozen.getsockname()[1], free_port(), healthy.sockets[0].getsockname()[1]]
            agents = [f"127.0.0.1:{port}" for port in ports]
            assert await metrics.fetch_pages(agents, {"Authorization": "Bearer token"}) == ["", "", "page"]
