"""Other routers' rules, for the simulator. They get the same reports as ours, which flatters some of them."""

import math

from stopline.deployments.fleet.routing import Demand, Forecast, Router


class _LowestScore(Router):
    def score(self, forecast: Forecast) -> float:
        raise NotImplementedError

    def choose(self, demand: Demand, forecasts: list[Forecast]) -> tuple[Forecast, float]:
        return min(forecasts, key=lambda each: (self.score(each), self._random.random())), math.inf


class DynamoRule(_LowestScore):
    """Its router's defaults: the prompt tokens left to compute, plus the context to decode on."""

    def score(self, forecast: Forecast) -> float:
        load, work = forecast.group.load, forecast.work
        context = load.waiting_context + load.running_context + work.context_tokens
        return load.prefill_tokens + work.prefill_tokens + context


class LMetricRule(_LowestScore):
    """arXiv 2603.15202: the prompt tokens left to compute, times the batch."""

    def score(self, forecast: Forecast) -> float:
        load = forecast.group.load
        return (load.prefill_tokens + forecast.work.prefill_tokens) * (load.waiting + load.running + 1)


class ServeRule(_LowestScore):
    """Ray Serve's default: of two groups drawn at random, the one with fewer requests."""

    def score(self, forecast: Forecast) -> float:
        return forecast.group.load.waiting + forecast.group.load.running

    def choose(self, demand: Demand, forecasts: list[Forecast]) -> tuple[Forecast, float]:
        return super().choose(demand, self._random.sample(forecasts, min(2, len(forecasts))))
