"""Sends each call to the group where it would cost the least time."""

import itertools
import math
import random

from stopline.deployments.fleet.prefixes import count_tokens
from stopline.deployments.fleet.routing.cost import predict_cost_s
from stopline.deployments.fleet.routing.forecast import Forecast, count_work, make_forecast
from stopline.deployments.fleet.routing.view import Booking, Demand, GroupView
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.fleet.timing.targets import Targets
from stopline.deployments.messages import QueueKey
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.reports import GroupReport, StepLoad, Ticket

QUEUE_TOO_LONG = "queue_too_long"  # the code of the refusal under `max_queue_wait_s`

# Until some group has run a step, only the proportions matter. They are those of a GPU.
_UNFITTED = StepModel(base_ms=1, prefill_token_ms=0.003, decode_sequence_ms=0.003)
_MAX_REFUSED = 3  # are told of with one call: clients that retry would make the load seem endless
_SEASONED_STEPS = 1000
_MAX_TRIES = 10  # the last is taken whatever other routers have sent


class Router:
    """Feed it each group's reports. To route by another rule, override `choose`."""

    def __init__(self, config: RoutingConfig, seed: int | None = None) -> None:
        self.config = config
        self.groups: dict[str, GroupView] = {}
        self._random = random.Random(seed)
        self.id = self._random.getrandbits(63)
        self._numbers = itertools.count()
        self._refused: set[QueueKey] = set()

    def update(self, name: str, report: GroupReport) -> bool:
        """False if a report was missed: ask the group for a snapshot. A group counts from its first."""
        if name not in self.groups:
            if not report.is_snapshot:
                return False
            self.groups[name] = GroupView(name, report)
        return self.groups[name].update(report, self.id)

    def remove(self, name: str) -> None:
        self.groups.pop(name, None)

    def route(self, demand: Demand, now: float) -> Booking | None:
        """None if no group would take it. Raises `ServingError` if it could not start in time."""
        if not (forecasts := self.foresee(demand, now)):
            return None
        if (limit_s := self.limit_wait_s(demand)) is not None:
            soonest_s = min(each.wait_s for each in forecasts)
            if not (forecasts := [each for each in forecasts if each.wait_s <= limit_s]):
                if len(self._refused) < _MAX_REFUSED:
                    self._refused.add(demand.first.queue_key)
                message = f"the request would wait {soonest_s:.1f} s to start, and max_queue_wait_s is"
                raise ServingError("overloaded", f"{message} {limit_s:g}", code=QUEUE_TOO_LONG)
        demand.num_tries += 1
        chosen, margin_s = self.choose(demand, forecasts)
        return self.book(demand, chosen, now, margin_s if demand.num_tries < _MAX_TRIES else math.inf)

    def limit_wait_s(self, demand: Demand) -> float | None:
        """An answer that has begun is never refused, and flex work has asked to wait."""
        is_exempt = demand.weights is not None or demand.first.queue_key.is_flex
        return None if is_exempt else self.config.max_queue_wait_s

    def release(self, booking: Booking) -> None:
        if group := self.groups.get(booking.group):
            group.release(booking)

    def foresee(self, demand: Demand, now: float) -> list[Forecast]:
        """For each group that would take the call. Closed, silent and avoided ones count only if all are."""
        groups = [each for each in self.groups.values() if each.takes(demand)]
        groups = [each for each in groups if each.report.info.is_open] or groups
        groups = [each for each in groups if not each.is_silent(now)] or groups
        groups = [each for each in groups if each.name not in demand.avoid] or groups
        # A new group is like the others, so it borrows the model of the one that has run the longest.
        eldest = max(self.groups.values(), key=lambda each: each.report.total.seconds, default=None)
        works: dict[int, StepLoad] = {}
        forecasts = []
        has_keys = self.config.prefix_routing and bool(demand.hashes)
        for group in groups:
            cached = group.count_cached_keys(demand) if has_keys else 0
            if cached not in works:
                works[cached] = count_work(demand, max(count_tokens(cached), demand.lent_tokens))
            model = (eldest.model if eldest and _is_new(group) else group.model) or _UNFITTED
            forecasts.append(make_forecast(demand, group, model, cached, works[cached]))
        return forecasts

    def choose(self, demand: Demand, forecasts: list[Forecast]) -> tuple[Forecast, float]:
        """The best, and by how many seconds. The group sends the call back if that lead has gone."""
        if len(forecasts) == 1:
            return forecasts[0], math.inf
        targets = Targets.settle(self.config, forecasts[0].model)
        costs = sorted(
            (predict_cost_s(demand, each, targets), self._random.random(), each) for each in forecasts
        )
        return costs[0][2], costs[1][0] - costs[0][0]

    def book(self, demand: Demand, chosen: Forecast, now: float, margin_s: float = math.inf) -> Booking:
        group, info = chosen.group, chosen.group.report.info
        keys = []
        if info.prefix_caching and self.config.prefix_routing and demand.hashes:
            mask = demand.mask(info.cache_salt)
            keys = [each ^ mask for each in demand.hashes[chosen.cached_keys :]]
        most_tokens = most_open = None
        if (limit_s := self.limit_wait_s(demand)) is not None and demand.num_tries < 2 * _MAX_TRIES:
            margin_s = min(margin_s, limit_s - chosen.wait_s)
            most_open = max(group.load.waiting + group.load.running, info.max_batch_size - 1)
        if margin_s < math.inf and (token_s := chosen.model.price_s(1, 0, 0, 0)):
            # A lead that rests on others' streams can go with a single call, so none buys much.
            leeway = info.max_batch_tokens // 8 + min(int(margin_s / token_s), info.max_batch_tokens // 2)
            most_tokens = group.load.prefill_tokens + leeway
        cached_tokens = max(chosen.cached_tokens, demand.lent_tokens)
        target_s = Targets.settle(self.config, chosen.model).token_s
        refused, self._refused = self._refused - {demand.first.queue_key}, set()
        limits = most_tokens, most_open, target_s
        ticket = Ticket(self.id, next(self._numbers), cached_tokens, keys, *limits, len(refused))
        adapter = demand.first.adapter.digest if demand.first.adapter else ""
        is_flex = demand.first.queue_key.is_flex
        booking = Booking(
            group.name, ticket, chosen.work, chosen.answer_tokens, adapter, now, is_flex, chosen.token_s
        )
        group.book(booking)
        return booking


def _is_new(group: GroupView) -> bool:
    return group.model is None or group.report.total.steps < _SEASONED_STEPS


class RoundRobin(Router):
    def __init__(self, config: RoutingConfig, seed: int | None = None) -> None:
        super().__init__(config, seed)
        self._turns = itertools.count(self.id)

    def choose(self, demand: Demand, forecasts: list[Forecast]) -> tuple[Forecast, float]:
        return forecasts[next(self._turns) % len(forecasts)], math.inf
