"""Whether another group should supply a prompt's first blocks: one that reads prompts, or one that has them.

Both questions are answered in the router's own currency, the seconds by which anyone is delayed.
"""

from typing import NamedTuple

from msgspec.structs import replace

from stopline.deployments.fleet.prefixes import count_tokens
from stopline.deployments.fleet.routing.cost import predict_cost_s
from stopline.deployments.fleet.routing.forecast import Forecast, make_forecast
from stopline.deployments.fleet.routing.router import Router
from stopline.deployments.fleet.routing.view import Booking, Demand, GroupView
from stopline.deployments.fleet.timing.slack import count_misses, predict_token_s
from stopline.deployments.fleet.timing.targets import Targets
from stopline.deployments.messages import SequenceRequest
from stopline.deployments.messages.reports import StepLoad

_MIN_TOKENS = 128  # fewer would not repay the calls and connections, which no step model sees
_STEPS_TO_START = 2  # of the borrower's, around a fill
_LATE_FACTOR, _LATE_S = 3, 2.0  # how far a forecast may be out before the borrower stops waiting
_UNFORESEEN_S = 60.0


class Source(NamedTuple):
    group: str
    num_tokens: int
    patience_s: float  # for the borrower's fill
    # Of a group that is to read the prompt.
    booking: Booking | None = None
    demand: Demand | None = None
    wait_s: float = 0.0  # by when it should have begun


def reading(sequence: SequenceRequest) -> SequenceRequest:
    """It brings the sequence's tokens into a group's cache, and adds none."""
    return replace(sequence, max_tokens=len(sequence.output_ids), is_lending=True)


def choose_reader(demand: Demand, decoders: Router, readers: Router, now: float) -> Source | None:
    """A prefill group, if that pays. Send it `reading(demand.first)`, and route the demand once it lends."""
    if not readers.groups or (here := _foresee_long_read(demand, decoders, now)) is None:
        return None
    length, info = _count_length(demand), here.group.report.info
    read = Demand([reading(demand.first)], demand.model_identity, demand.weights, demand.avoid)
    read.hashes = demand.hashes
    offers = [each for each in readers.foresee(read, now) if _can_lend(each.group, here.group)]
    if here.group.model and not _has_read_prompts(*readers.groups.values()):
        offers = [make_forecast(read, each.group, here.model, each.cached_keys, each.work) for each in offers]
    if (there := _find_best(read, offers, readers)) is None:
        return None
    if (limit_s := decoders.limit_wait_s(demand)) is not None and max(here.wait_s, there.wait_s) > limit_s:
        return None

    def book(patience_s: float) -> Source:
        booking = readers.book(read, there, now)
        return Source(there.group.name, length, patience_s, booking, read, _LATE_FACTOR * there.wait_s)

    if not _has_read_prompts(here.group, there.group):  # with nothing to go by, the operator's split stands
        return book(_UNFORESEEN_S)
    if not _has_read_prompts(here.group):
        here = make_forecast(demand, here.group, there.model, here.cached_keys, here.work)
    fetch_s = (length - here.cached_tokens) * (info.fetch_token_s or 0)
    read_s = there.first_token_s - there.wait_s
    # Each chunk travels while the next is read, so only the slower of the two takes all its time.
    num_chunks = -(-there.work.prefill_tokens // there.group.report.info.max_batch_tokens)
    overlapped_s = min(read_s, fetch_s) * (1 - 1 / num_chunks) if info.lends_prefixes else 0
    fill_s = read_s + fetch_s - overlapped_s
    first_token_s = there.wait_s + fill_s + _STEPS_TO_START * here.token_s
    if not _pays(here, first_token_s, Targets.settle(decoders.config, here.model)):
        return None
    return book(_LATE_FACTOR * fill_s + _LATE_S)


def wants_reader(demand: Demand, decoders: Router, now: float) -> bool:
    """Whether prompts like this one are reason to start a prefill group."""
    here = _foresee_long_read(demand, decoders, now)
    return here is not None and _is_noticed(here, Targets.settle(decoders.config, here.model))


def choose_neighbour(demand: Demand, booking: Booking, router: Router, now: float) -> Source | None:
    """A group that holds more of the prompt than the booked one, if fetching is quicker than computing."""
    own, start = router.groups[booking.group], booking.ticket.cached_tokens
    info = own.report.info
    if info.fetch_token_s is None or not info.lends_prefixes or not router.config.prefix_routing:
        return None
    if count_tokens(len(demand.hashes)) - start < _MIN_TOKENS:
        return None
    lenders = [
        each
        for each in router.groups.values()
        if each is not own and _can_lend(each, own) and not each.is_silent(now)
    ]
    held = {each.name: count_tokens(each.count_cached_keys(demand)) for each in lenders}
    if not held or (end := max(held.values())) - start < _MIN_TOKENS:
        return None
    # A new group has no prices yet, and it is the one with the most to fetch.
    lender = max(held, key=held.__getitem__)
    if (model := own.model if _has_read_prompts(own) else router.groups[lender].model) is None:
        return None
    step_s = model.predict_s(StepLoad(0, 0, own.load.running, own.load.running_context))
    fill_s = (end - start) * info.fetch_token_s + _STEPS_TO_START * step_s
    compute_s = model.predict_s(StepLoad.of([(start, end)], ()))
    if fill_s >= compute_s:
        return None
    booking.ticket = replace(booking.ticket, cached_tokens=end)
    return Source(lender, end, max(compute_s, _LATE_FACTOR * fill_s))


def book_taker(demand: Demand, router: Router, now: float, kv_tokens: int) -> Booking | None:
    """A group that could run these sequences at once. An answer must not move only to wait.

    Nor to end sooner, so the group's cache must hold `kv_tokens`.
    """
    context = sum(len(each.prompt_ids) + len(each.output_ids) for each in demand.sequences)

    def has_room(group: GroupView) -> bool:
        info, load = group.report.info, group.load
        if 0 < info.kv_tokens < kv_tokens:
            return False
        num_open, held = load.running + load.waiting, load.kv_tokens_used + load.waiting_context
        has_places = num_open + len(demand.sequences) <= info.max_batch_size
        return not num_open or (has_places and (not info.kv_tokens or held + context <= info.kv_tokens))

    best = _find_best(demand, [each for each in router.foresee(demand, now) if has_room(each.group)], router)
    return router.book(demand, best, now) if best else None


def _count_length(demand: Demand) -> int:
    return len(demand.first.prompt_ids) + len(demand.first.output_ids)


def _foresee_long_read(demand: Demand, decoders: Router, now: float) -> Forecast | None:
    """On the best decoding group, unless that has little to read or could not fetch it."""
    if (length := _count_length(demand)) < _MIN_TOKENS or not demand.hashes:
        return None
    if (here := _find_best(demand, decoders.foresee(demand, now), decoders)) is None:
        return None
    info = here.group.report.info
    is_cached = length - here.cached_tokens < _MIN_TOKENS or here.cached_keys == len(demand.hashes)
    can_fetch = info.fetch_token_s is not None and (info.lends_prefixes or _is_one_answer(demand))
    return here if can_fetch and not is_cached else None


def _is_noticed(here: Forecast, targets: Targets) -> bool:
    """Whether reading the prompt there would make a token late."""
    return here.prefill_s + here.token_s > targets.token_s


def _pays(here: Forecast, first_token_s: float, targets: Targets) -> bool:
    if not _is_noticed(here, targets):
        return False
    if here.first_token_s <= targets.first_token_s < first_token_s and _can_bear(here, targets):
        return False
    # Those that it would hold up include the next to come, even where the group is idle now.
    num_held_up = 1 + here.group.load.running + here.group.load.waiting
    return first_token_s - here.first_token_s < num_held_up * here.prefill_s


def _can_bear(here: Forecast, targets: Targets) -> bool:
    """Whether its streams would keep their target. One first token is not worth several answers."""
    if not (slack := here.group.load.slack):
        return True
    is_quick = predict_token_s(here.token_s) <= targets.token_s  # or its slack leaves most streams out
    return is_quick and count_misses(slack, targets.token_s, here.prefill_s) < 1


def _find_best(demand: Demand, forecasts: list[Forecast], router: Router) -> Forecast | None:
    if not forecasts:
        return None
    targets = Targets.settle(router.config, forecasts[0].model)
    return min(forecasts, key=lambda each: predict_cost_s(demand, each, targets))


def _can_lend(lender: GroupView, borrower: GroupView) -> bool:
    theirs, own = lender.report.info, borrower.report.info
    is_alike = (theirs.weights, theirs.cache_salt) == (own.weights, own.cache_salt)
    return is_alike and theirs.is_open and theirs.fetch_token_s is not None


def _has_read_prompts(*groups: GroupView) -> bool:
    """Whether any has read enough for its prices to mean something."""
    return any(each.model and each.report.total.load.prefill_tokens >= 4 * _MIN_TOKENS for each in groups)


def _is_one_answer(demand: Demand) -> bool:
    return len(demand.sequences) == 1 and demand.first.max_tokens - len(demand.first.output_ids) > 1
