"""`stopline plan`."""

import argparse
import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tqdm import tqdm

from stopline.app.cli.simulation.inputs import load_trace, name_profile, read_settings
from stopline.app.cli.simulation.simulate import name_duration
from stopline.app.graph.settings import Settings
from stopline.app.simulation.outcome import Outcome
from stopline.app.simulation.planning import FleetSearch, Layout, Plan
from stopline.app.simulation.replay import settle_targets
from stopline.deployments.fleet.traces.synthetic import make_trace
from stopline.deployments.fleet.traces.trace import Trace
from stopline.deployments.messages.errors import StartupError

_LEAST_REQUESTS, _MOST_REQUESTS = 2000, 1_000_000
_LEAST_S = 120  # or a fleet that is too small would not have fallen behind yet


def run_plan(options: argparse.Namespace, given: Mapping[str, Any]) -> int:
    """Raises `StartupError`."""
    settings = read_settings(options, given)
    trace = _find_trace(options, settings)

    @contextlib.contextmanager
    def progress(layout: Layout) -> Iterator[Callable[[], object]]:
        with tqdm(None, str(layout), len(trace.arrivals), unit=" requests", leave=False, disable=None) as bar:
            yield bar.update

    plan = FleetSearch(trace, settings, options.share, options.routers, progress).run(
        may_scale=bool(options.trace)
    )
    if options.json:
        print(json.dumps(_summarize(plan), indent=2))
        return 0
    targets = settle_targets(settings)
    print(
        f"Simulated: {len(trace.arrivals):,} requests in {name_duration(trace.duration_s)} on "
        f"{name_profile(options, given)}. {100 * options.share:g}% must get a first token within "
        f"{name_duration(targets.first_token_s)}, and later ones within {name_duration(targets.token_s)}.\n"
    )
    print(*_tabulate(plan, options.share), "", *_advise(plan), sep="\n")
    return 0


def _find_trace(options: argparse.Namespace, settings: Settings) -> Trace:
    load = options.rate, options.prompt_tokens, options.output_tokens
    if options.trace and not any((*load, options.prefix_tokens)):
        return load_trace(options, settings)
    if options.trace or not all(load):
        raise StartupError("give either a trace, or --rate with --prompt-tokens and --output-tokens")
    if (options.prefix_tokens or 0) > options.prompt_tokens:
        raise StartupError("--prefix-tokens must be at most --prompt-tokens, which includes them")
    rate, answer_s = options.rate * options.speed, options.output_tokens * settle_targets(settings).token_s
    count = options.requests or max(_LEAST_REQUESTS, round(rate * max(_LEAST_S, 5 * answer_s)))
    if count > _MOST_REQUESTS and not options.requests:
        raise StartupError(
            f"it would take {count:,} requests to settle: plan a part of that rate, or give --requests"
        )
    return make_trace(count, rate, options.prompt_tokens, options.output_tokens, options.prefix_tokens or 0)


def _list_settings(layout: Layout, outcome: Outcome) -> dict[str, float]:
    targets = {
        "first_token_target_s": outcome.targets.first_token_s,
        "token_target_s": outcome.targets.token_s,
    }
    return {name: value for name, value in layout._asdict().items() if value} | targets


def _summarize(plan: Plan) -> dict[str, Any]:
    def describe(layout: Layout | None) -> dict[str, Any] | None:
        if layout is None:
            return None
        outcome = plan.held[layout]
        counts = {
            "groups": layout.max_replicas + layout.prefill_replicas,
            "prefill_groups": layout.prefill_replicas,
        }
        return outcome.summarize() | counts | {"settings": _list_settings(layout, outcome)}

    choices = {"mixed": describe(plan.mixed), "split": describe(plan.split), "scaled": describe(plan.scaled)}
    return (choices["split"] or choices["mixed"] or {}) | choices


def _tabulate(plan: Plan, share: float) -> list[str]:
    rows = [("Fleet", "Within targets", "Cached", "GPU-hours")]
    for layout in sorted(plan.tried, key=lambda each: (each.min_replicas < each.max_replicas, each[::-1])):
        if outcome := plan.held.get(layout):
            rows.append(
                (
                    str(layout),
                    f"{outcome.within_targets:.1%}",
                    f"{outcome.cached:.1%}",
                    f"{outcome.gpu_hours:.2f}",
                )
            )
        else:
            rows.append((str(layout), f"under {100 * share:g}%", "", ""))
    return [f"{name:<26}{within:>14}{cached:>9}{hours:>12}".rstrip() for name, within, cached, hours in rows]


def _advise(plan: Plan) -> Iterator[str]:
    def paste(layout: Layout) -> str:
        settings = _list_settings(layout, plan.held[layout])
        flags = (
            each for name, value in settings.items() for each in (f"--{name.replace('_', '-')}", f"{value:g}")
        )
        return f"\n    {' '.join(flags)}\n"

    best = plan.split or plan.mixed
    yield f"Use {best}: {plan.held[best].gpu_hours:.2f} GPU-hours."
    if plan.split:
        yield f"Without separate prefill it takes {plan.mixed}."
    elif any(each.prefill_replicas for each in plan.tried):
        yield "Separate prefill would not save a group."
    yield paste(best)
    if plan.scaled:
        yield f"Or let it scale from {plan.scaled}: {plan.held[plan.scaled].gpu_hours:.2f} GPU-hours."
        yield paste(plan.scaled)
