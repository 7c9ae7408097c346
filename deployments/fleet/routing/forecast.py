"""What would happen if a call went to a group, in seconds, by that group's own step model."""

from dataclasses import dataclass

from stopline.deployments.fleet.prefixes import count_tokens
from stopline.deployments.fleet.reporter import count_prefills
from stopline.deployments.fleet.routing.view import Demand, GroupView
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages.reports import GroupInfo, GroupLoad, StepLoad


@dataclass(slots=True)
class Forecast:
    group: GroupView
    model: StepModel
    cached_keys: int
    work: StepLoad  # the call's prefill, and what it then adds to each step
    answer_tokens: int  # expected of each of its sequences
    wait_s: float  # until its prefill starts
    prefill_s: float  # by which it holds up the group's other sequences
    first_token_s: float
    token_s: float  # of a step that only decodes, once all that wait have begun

    @property
    def cached_tokens(self) -> int:
        return count_tokens(self.cached_keys)


def count_work(demand: Demand, cached_tokens: int) -> StepLoad:
    spans = [(start, end) for _, start, end in count_prefills(demand.sequences, cached_tokens)]
    return StepLoad.of(spans, (end for _, end in spans))


def predict_wait_s(info: GroupInfo, load: GroupLoad, model: StepModel, context_tokens: int = 0) -> float:
    """Until a sequence of that length could start: the prefill ahead of it, then a place and room for it."""
    num_open, context = load.waiting + load.running, load.waiting_context + load.running_context
    if not num_open:
        return 0.0
    ahead_s = model.price_s(load.prefill_tokens, load.attended_pairs, 0, 0) if load.waiting else 0.0
    if steps := load.prefill_tokens // info.max_batch_tokens:
        ahead_s += steps * (model.base_ms / 1000 + model.price_s(0, 0, load.running, load.running_context))
    if num_open < info.max_batch_size and context + context_tokens <= info.kv_tokens:
        return ahead_s
    places: float = info.max_batch_size
    if info.kv_tokens:
        # Running sequences may share blocks, which only the group can count.
        held = min(load.kv_tokens_used or load.running_context, load.running_context) + load.waiting_context
        places = min(places, 1 + num_open * max(0, info.kv_tokens - context_tokens) / max(1, held))
    if (num_to_end := num_open + 1 - places) <= 0:
        return ahead_s
    step_s = model.base_ms / 1000 + model.price_s(0, 0, places, places * context / num_open)
    first_end = min(load.fewest_tokens_left, load.answer_tokens / places)
    later_ends = max(0, num_to_end - 1) / places * load.tokens_left / num_open
    return ahead_s + (first_end + later_ends) * step_s


def make_forecast(
    demand: Demand, group: GroupView, model: StepModel, cached_keys: int, work: StepLoad
) -> Forecast:
    info, load, first = group.report.info, group.load, demand.first
    wait_s = predict_wait_s(info, load, model, len(first.prompt_ids) + len(first.output_ids))
    if first.adapter and not group.has_adapter(first.adapter.digest):
        wait_s += info.adapter_load_s
    prefill_s = model.price_s(work.prefill_tokens, work.attended_pairs, 0, 0)
    batch = load.waiting + load.running + work.decode_sequences
    share = min(1.0, info.max_batch_size / batch)
    context = load.waiting_context + load.running_context + work.context_tokens
    token_s = model.base_ms / 1000 + model.price_s(0, 0, share * batch, share * context)
    steps = -(-work.prefill_tokens // info.max_batch_tokens)
    answer_tokens = min(first.max_tokens - len(first.output_ids), int(load.answer_tokens))
    first_token_s = wait_s + prefill_s + steps * token_s
    return Forecast(group, model, cached_keys, work, answer_tokens, wait_s, prefill_s, first_token_s, token_s)
