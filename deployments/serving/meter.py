"""Records a replica's metrics, both for our own `/metrics` and through Serve, for Ray's agents."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve import metrics as serve_metrics

from stopline.deployments.observability.metrics import Metric
from stopline.deployments.observability.registry import Reading, Totals
from stopline.deployments.serving.coordinator import REPORT_EVERY_S, find_board

logger = logging.getLogger("ray.serve")

_FIRST_REPORT_S = 5.0  # starting the board would compete with the first answer
_BOARD_WAIT_S = 8.0  # within Prometheus's own 10 s


class ServeMeter:
    def __init__(self, model_name: str = "") -> None:
        """Without a model, each record names its own."""
        self._model_name = model_name
        self._reporter = _reporter()
        self._gauges: dict[Metric, float] = {}

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        labels.setdefault("model", self._model_name)
        self._reporter.totals.record(metric, value, labels)
        self._reporter.has_news = True
        if value or metric.kind != "counter":  # Ray refuses to add 0
            _ray_recorder(metric)(value, labels)
        if metric.kind == "gauge":
            self._gauges[metric] = value

    def repeat_gauges(self) -> None:
        """Call this every few seconds: Ray drops a gauge that has not been set lately."""
        for metric, value in list(self._gauges.items()):
            _ray_recorder(metric)(value, {"model": self._model_name})


async def read_metrics() -> Reading:
    """Of the whole application, with this replica's up to date. Raises `RayError`."""
    return await asyncio.to_thread(_reporter().read)


async def replaces_a_failure() -> bool:
    """Whether this replica takes the place of one that failed or was killed."""
    await asyncio.sleep(_FIRST_REPORT_S)
    try:
        return await asyncio.to_thread(_reporter().claim_failure)
    except RayError as error:
        logger.warning("A restart may go uncounted: %s", error)
        return False


async def send_last_report() -> None:
    """Call it when a healthy replica shuts down."""
    await asyncio.to_thread(_reporter().try_post, is_last=True)


class _Reporter:
    """Has a thread of its own, so that a busy event loop does not make the reports late."""

    def __init__(self) -> None:
        context = serve.get_replica_context()
        self._application, self._deployment = context.app_name, context.deployment
        self._replica = context.replica_id.unique_id
        self._board: Any = None
        self._posted_at = 0.0
        self.totals = Totals(self._replica)
        self.has_news = True
        threading.Thread(target=self._report_forever, name="metrics", daemon=True).start()

    def try_post(self, is_last: bool = False) -> None:
        if is_last and not self._posted_at and not self.totals.report():
            return
        try:
            self._post(is_last)
        except RayError as error:
            logger.debug("Could not report metrics: %s", error)  # `/metrics` says so if it lasts

    def read(self) -> Reading:
        self._post(is_last=False)
        return self._ask("read")

    def claim_failure(self) -> bool:
        return bool(self._ask("claim_failure", self._deployment))

    def _post(self, is_last: bool) -> None:
        self.has_news, self._posted_at = False, time.monotonic()
        self._ask("post", self._deployment, self._replica, self.totals.report(), is_last)

    def _ask(self, method: str, *arguments: Any) -> Any:
        board = self._board = self._board or find_board(self._application)
        try:
            return ray.get(getattr(board, method).remote(*arguments), timeout=_BOARD_WAIT_S)
        except RayError:
            self._board, self.has_news = None, True
            raise

    def _report_forever(self) -> None:
        time.sleep(_FIRST_REPORT_S)
        while True:
            if self.has_news or time.monotonic() - self._posted_at > 2 * REPORT_EVERY_S:
                self.try_post()
            time.sleep(REPORT_EVERY_S)


@cache
def _reporter() -> _Reporter:
    return _Reporter()


@cache
def _ray_recorder(metric: Metric) -> Callable[..., Any]:
    labels: Any = ("model", *metric.labels)  # Serve annotates any number of them as one
    if metric.kind == "counter":
        return serve_metrics.Counter(metric.name, metric.description, labels).inc
    if metric.kind == "gauge":
        return serve_metrics.Gauge(metric.name, metric.description, labels).set
    return serve_metrics.Histogram(metric.name, metric.description, list(metric.buckets), labels).observe
