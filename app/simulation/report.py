"""Draws an outcome over time, as one HTML file that needs no script or network."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import numpy as np

from stopline.app.simulation.outcome import Outcome, PoolHistory

_NUM_BINS = 120
_REQUESTS_PER_BIN = 30  # at least, on average, or percentiles would be noise
_WIDTH, _HEIGHT = 1000, 150
_TIME_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10_800, 21_600, 86_400, 864_000)

Points = list[tuple[float, float]]  # a value of NaN breaks the line


class _Line(NamedTuple):
    label: str
    points: Points


class _Chart(NamedTuple):
    title: str
    paths: list[tuple[str, str]]  # each with its label
    levels: list[tuple[float, str]]  # the heights of the grid's lines, with their values
    target: float | None  # its height


def render_report(outcome: Outcome, heading: str, rows: Sequence[tuple[str, str]]) -> str:
    end_s = max(outcome.duration_s, 1e-3)
    bin_s = max(outcome.arrived_at[-1], 1) / min(
        _NUM_BINS, math.ceil(len(outcome.arrived_at) / _REQUESTS_PER_BIN)
    )
    edges_s = np.arange(0, max(outcome.arrived_at[-1], 1) + bin_s / 2, bin_s)
    bins = np.split(np.arange(len(outcome.arrived_at)), np.searchsorted(outcome.arrived_at, edges_s[1:-1]))

    def over_time(label: str, values: Sequence[float]) -> _Line:
        """Each bin is a level stretch, so that one between two gaps still shows."""
        times_s = np.minimum(edges_s, end_s)
        return _Line(label, [(times_s[n + side], value) for n, value in enumerate(values) for side in (0, 1)])

    def percentiles(times: np.ndarray) -> list[_Line]:
        known = [each[~np.isnan(each)] for each in (times[members] for members in bins)]
        return [
            over_time(label, [np.percentile(each, rank) if len(each) else math.nan for each in known])
            for label, rank in (("median", 50), ("90th percentile", 90))
        ]

    def rate(label: str, amounts: np.ndarray) -> _Line:
        return over_time(label, [amounts[members].sum() / bin_s for members in bins])

    tokens = {"prompts": outcome.prompt_tokens, "of those cached": outcome.cached_tokens}
    within = [100 * outcome.is_within[members].mean() if len(members) else math.nan for members in bins]
    charts = [
        _draw("Requests a second", [rate("", np.ones(len(outcome.arrived_at)))], end_s),
        _draw(
            "Tokens a second",
            [rate(*each) for each in (*tokens.items(), ("answers", outcome.output_tokens))],
            end_s,
        ),
        _draw("Groups", _count_groups(outcome), end_s, least_step=1),
        _draw("Within targets, %", [over_time("", within)], end_s),
        _draw("First token, s", percentiles(outcome.first_token_s), end_s, outcome.targets.first_token_s),
        _draw("Later tokens, ms", percentiles(1000 * outcome.token_s), end_s, 1000 * outcome.targets.token_s),
    ]
    step_s = next((each for each in _TIME_STEPS_S if end_s / each <= 12), end_s / 10)
    ticks = [(at_s / end_s * _WIDTH, _name_time(at_s, step_s)) for at_s in np.arange(0, end_s, step_s)]
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        heading=heading, rows=rows, charts=charts, ticks=ticks, width=_WIDTH, height=_HEIGHT
    )


def _count_groups(outcome: Outcome) -> list[_Line]:
    def steps(label: str, pool: PoolHistory, field: str) -> _Line:
        ends_s = [*(each.at_s for each in pool.counts[1:]), outcome.duration_s]
        spans = zip(pool.counts, ends_s, strict=True)
        return _Line(
            label, [(at_s, getattr(each, field)) for each, end_s in spans for at_s in (each.at_s, end_s)]
        )

    lines = [steps("ready", outcome.decoders, "ready")]
    if any(each.held != each.ready for each in outcome.decoders.counts):
        lines.append(steps("with those starting or draining", outcome.decoders, "held"))
    if outcome.readers.extent[1]:
        lines.append(steps("prefill", outcome.readers, "ready"))
    return lines


def _draw(
    title: str, lines: list[_Line], end_s: float, target: float | None = None, least_step: float = 0
) -> _Chart:
    most = max((value for line in lines for _, value in line.points if not math.isnan(value)), default=0)
    if target:  # an overload runs off the top, rather than flattening all the rest
        most = min(max(most, 1.1 * target), 4 * target)
    unit = 10 ** math.floor(math.log10((most := most or 1) / 4))
    step = max(least_step, next(each * unit for each in (1, 2, 5, 10) if most / (each * unit) <= 5))
    count = math.ceil(most / step - 1e-9)

    def place(value: float) -> float:
        return round(_HEIGHT * (1 - min(value / (count * step), 1)), 1)

    def trace(points: Points) -> str:
        moves, verb = [], "M"
        for at_s, value in points:
            if not math.isnan(value):
                moves.append(f"{verb}{at_s / end_s * _WIDTH:.1f} {place(value)}")
            verb = "M" if math.isnan(value) else "L"
        return "".join(moves)

    levels = [(place(number * step), f"{number * step:,.10g}") for number in range(count + 1)]
    return _Chart(
        title, [(each.label, trace(each.points)) for each in lines], levels, target and place(target)
    )


def _name_time(at_s: float, step_s: float) -> str:
    unit, size_s = ("h", 3600) if step_s >= 3600 else ("min", 60) if step_s >= 60 else ("s", 1)
    return f"{at_s / size_s:.0f} {unit}"
