"""How much a call would delay itself and everyone else on a group."""

from stopline.deployments.fleet.routing.forecast import Forecast
from stopline.deployments.fleet.routing.view import Demand
from stopline.deployments.fleet.targets import Targets


def predict_cost_s(demand: Demand, forecast: Forecast, targets: Targets) -> float:
    load, work = forecast.group.load, forecast.work
    others = 1 + load.waiting + load.running + load.flex * demand.first.queue_key.is_flex
    added_s = forecast.model.price_s(0, 0, work.decode_sequences, work.context_tokens)
    own_s = forecast.first_token_s + forecast.answer_tokens * forecast.token_s
    return own_s + others * (forecast.prefill_s + added_s * forecast.answer_tokens / 2)
