"""`stopline simulate`."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stopline.app.cli.simulation.inputs import load_trace, name_profile, read_settings
from stopline.app.simulation.outcome import Outcome, PoolHistory
from stopline.app.simulation.replay import simulate
from stopline.app.simulation.report import render_report
from stopline.deployments.fleet.routing import RoundRobin, Router
from stopline.deployments.messages.errors import StartupError


def run_simulate(options: argparse.Namespace, given: Mapping[str, Any]) -> int:
    """Raises `StartupError`."""
    settings, router = read_settings(options, given), Router
    if options.routing == "round-robin":  # which does not look for a prefix on other groups either
        settings, router = settings.model_copy(update={"prefix_routing": False}), RoundRobin
    trace = load_trace(options, settings)
    if options.report and not Path(options.report).expanduser().parent.is_dir():
        raise StartupError(f"cannot write {options.report}: there is no such folder")
    with tqdm(total=len(trace.arrivals), unit=" requests", leave=False, disable=None) as bar:
        outcome = simulate(trace, settings, router, options.routers, lambda _: bar.update())
    heading = (
        f"Simulated: {Path(options.trace).name} at {options.speed:g}x on {name_profile(options, given)}, "
        f"routing {options.routing} with {options.routers} router{'s' * (options.routers > 1)}"
    )
    rows = _describe(outcome, settings.profile.startup_s)
    if options.json:
        print(json.dumps(outcome.summarize(), indent=2))
    else:
        print(heading, "", *(f"{name:<16}{value}" for name, value in rows), "", *_tabulate(outcome), sep="\n")
    if options.report:
        try:
            Path(options.report).expanduser().write_text(
                render_report(outcome, heading, rows), encoding="utf-8"
            )
        except OSError as error:
            raise StartupError(f"cannot write {options.report}: {error.strerror}") from None
    return 0


def name_duration(seconds: float) -> str:
    for unit, size_s in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (1 if unit == "s" else 2) * size_s:
            return f"{seconds / size_s:.3g} {unit}"
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else "1 s"


def _describe(outcome: Outcome, startup_s: float) -> list[tuple[str, str]]:
    def count(pool: PoolHistory) -> str:
        fewest, most = pool.extent
        return str(most) if fewest == most else f"{fewest} to {most}"

    groups = count(outcome.decoders)
    if outcome.readers.extent[1]:
        groups += f" decoding and {count(outcome.readers)} prefill"
    if len(outcome.decoders.counts) + len(outcome.readers.counts) > 2:
        groups += f", starting in {startup_s:g} s" + ("" if startup_s else " (set --startup-s)")
    refused = f", {number:,} refused" if (number := (~outcome.is_served).sum()) else ""
    return [
        ("Requests", f"{len(outcome.arrived_at):,} in {name_duration(outcome.arrived_at[-1])}{refused}"),
        (
            "Within targets",
            f"{outcome.within_targets:.1%} ({outcome.worst_window:.1%} in the worst ten minutes)",
        ),
        ("Cached", f"{outcome.cached:.1%} of prompt tokens"),
        ("Groups", groups),
        ("GPU-hours", f"{outcome.gpu_hours:.2f}"),
    ]


def _tabulate(outcome: Outcome) -> list[str]:
    summary = outcome.summarize()
    table = [["", *summary["total_s"], "target"]]
    for name, key, target_s in (
        ("First token", "first_token_s", outcome.targets.first_token_s),
        ("Later tokens", "token_s", outcome.targets.token_s),
        ("Whole answer", "total_s", None),
    ):
        times_s = [*summary[key].values(), target_s]
        table.append([name, *("-" if each is None else name_duration(each) for each in times_s)])
    return [f"{name:<14}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in table]
