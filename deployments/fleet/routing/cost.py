"""What a call would cost on a group: the time that it and everyone else there would lose.

A missed target counts as much as a whole wait for a first token. So a long prompt goes where the streams can
bear it, and a short answer where no prompt is in its way.
"""

import math

from stopline.deployments.fleet.routing.forecast import Forecast
from stopline.deployments.fleet.routing.view import Demand
from stopline.deployments.fleet.timing.slack import count_misses, predict_token_s
from stopline.deployments.fleet.timing.targets import Targets

_LATER_WEIGHT = 0.2  # a second that is spread over a stream, against one before its first token
_SURENESS = 8  # a forecast is good to about one part in so many


def predict_cost_s(demand: Demand, forecast: Forecast, targets: Targets) -> float:
    load, work, prefill_s = forecast.group.load, forecast.work, forecast.prefill_s
    others = load.waiting + load.running + load.flex * demand.first.queue_key.is_flex
    added_s = forecast.model.price_s(0, 0, work.decode_sequences, work.context_tokens)
    later_s = forecast.answer_tokens * forecast.token_s
    later_s += others * (prefill_s + added_s * forecast.answer_tokens / 2)
    # The prefill counts again for whoever comes next, and lateness so that a miss is not made worse.
    late_s = max(0.0, forecast.first_token_s - targets.first_token_s)
    time_s = forecast.first_token_s + prefill_s + late_s + _LATER_WEIGHT * later_s
    if demand.first.queue_key.is_flex:  # it has no target, and gives way to those that have
        return time_s
    return time_s + targets.first_token_s * _predict_misses(forecast, targets)


def _predict_misses(forecast: Forecast, targets: Targets) -> float:
    misses = _guess_chance(forecast.first_token_s, targets.first_token_s)
    if forecast.answer_tokens > 1:
        misses += _guess_chance(predict_token_s(forecast.token_s), targets.token_s)
    # As if it were the only prompt. Or else a group whose backlog has doomed its streams would draw more.
    if slack := forecast.group.load.slack:
        misses += count_misses(slack, targets.token_s, forecast.prefill_s)
    return misses


def _guess_chance(predicted_s: float, target_s: float) -> float:
    """That the true time is over the target."""
    return 1 / (1 + math.exp(_SURENESS * (1 - predicted_s / target_s)))
