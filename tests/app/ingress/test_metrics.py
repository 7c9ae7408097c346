import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stopline.app.ingress.routes.metrics import DECLARED, render
from stopline.deployments.observability import metrics, registry
from stopline.deployments.observability.registry import MetricsRegistry, Tally, Totals
from tests.support.doc_pages import ROOT


@pytest.fixture
def alive():
    return {"a", "b"}


@pytest.fixture
def reports(alive):
    reports = MetricsRegistry(alive.__contains__)
    for replica in "ab":
        totals = Totals(replica)
        totals.record(metrics.FINISHES, 3, {"model": "m", "reason": "stop"})
        totals.record(metrics.QUEUE_TIME, 0.3, {"model": "m"})
        totals.record(metrics.RUNNING, 7, {"model": "m"})
        reports.post("Engine", replica, totals.report(), is_last=False)
    return reports


def lines(reports, prefix):
    return [line for line in render(reports.read()).decode().splitlines() if line.startswith(prefix)]


def test_a_tally_gives_sums_last_values_and_every_observation_once():
    tally = Tally()
    for value in (2, 3):
        for metric in (metrics.FINISHES, metrics.RUNNING, metrics.QUEUE_TIME):
            tally.add(metric, value, {"model": "m"})
    tally.add(metrics.FINISHES, 0, {"model": "other"})
    assert [(metric.kind, value, labels["model"]) for metric, value, labels in tally.take()] == [
        *(("counter", 5, "m"), ("gauge", 3, "m"), ("histogram", 2, "m"), ("histogram", 3, "m")),
        ("counter", 0, "other"),
    ]
    assert list(tally.take()) == []


def test_replicas_are_merged_into_one_page(reports):
    parsed = list(text_string_to_metric_families(render(reports.read()).decode()))
    assert [(family.name, family.type) for family in parsed[:-1]] == [(m.name, m.kind) for m in DECLARED]
    assert lines(reports, "stopline_finishes") == [
        'stopline_finishes_total{model="m",reason="stop",replica="a"} 3.0',
        'stopline_finishes_total{model="m",reason="stop",replica="b"} 3.0',
    ]
    assert 'stopline_queue_time_seconds_sum{model="m",replica="b"} 0.3' in lines(reports, "stopline_queue")
    assert lines(reports, "stopline_preemptions") == ["stopline_preemptions_total 0.0"]
    assert lines(reports, "stopline_metrics") == ["stopline_metrics_late_replicas 0.0"]


def test_a_silent_replica_keeps_its_counts_and_is_called_late(reports, alive, monkeypatch):
    monkeypatch.setattr(registry, "LATE_S", 0)
    alive.remove("b")
    assert reports.read().late == ["Engine a"]
    assert len(lines(reports, "stopline_finishes")) == 2
    assert lines(reports, "stopline_running") == ['stopline_running_sequences{model="m",replica="a"} 7.0']
    assert lines(reports, "stopline_metrics") == ["stopline_metrics_late_replicas 1.0"]
    monkeypatch.setattr(registry, "KEPT_S", 0)
    assert len(lines(reports, "stopline_finishes")) == 1


def test_only_a_death_without_a_last_report_is_a_failure_and_only_once(reports, alive):
    assert not reports.take_failure("Engine")
    reports.post("Engine", "a", {}, is_last=True)
    alive.clear()
    assert not reports.take_failure("Engine_other")
    assert [reports.take_failure("Engine") for _ in range(2)] == [True, False]


def test_the_dashboard_and_the_manual_have_every_metric_and_no_other(reports):
    totals = Totals("a")
    for metric in DECLARED:
        totals.record(metric, 1, dict.fromkeys(("model", *metric.labels), "x"))
    reports.post("Engine", "a", totals.report(), is_last=False)
    families = list(text_string_to_metric_families(render(reports.read()).decode()))
    samples = [sample for family in families for sample in family.samples]
    panels = json.loads((ROOT / "docs/examples/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    manual = (ROOT / "docs/reference/observability.md").read_text()

    assert set(re.findall(r"stopline_\w+", queries)) <= {sample.name for sample in samples}
    assert [each.name for each in families if each.name not in queries or each.name not in manual] == []
    groupings = {label for labels in re.findall(r"by \((.+?)\)", queries) for label in labels.split(", ")}
    assert groupings <= {label for sample in samples for label in sample.labels}
