"""How fast each routing rule can play a trace to simulated groups while 90% of requests keep the targets."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.rivals import DynamoRule, LMetricRule, ServeRule
from stopline.app.graph.settings import Settings
from stopline.app.simulation.outcome import Outcome
from stopline.app.simulation.replay import simulate
from stopline.deployments.fleet.routing import RoundRobin, Router
from stopline.deployments.fleet.traces.reading import read_trace

RULES = {
    "ours": Router,
    "lmetric": LMetricRule,
    "dynamo": DynamoRule,
    "serve": ServeRule,
    "round-robin": RoundRobin,
}
GOAL = 0.9


def find_speed(play: Callable[[float], Outcome], speed: float) -> tuple[float, Outcome]:
    """Where the share within targets crosses the goal, and the last run that kept it."""
    runs, factor = {speed: play(speed)}, 1.08
    while True:
        kept = max((each for each in runs if runs[each].within_targets >= GOAL), default=0.0)
        missed = min((each for each in runs if each > kept), default=None)
        if kept and missed and missed / kept < 1.09:
            above, below = runs[kept].within_targets, runs[missed].within_targets
            return kept + (missed - kept) * (above - GOAL) / (above - below), runs[kept]
        if missed and missed < 0.01:
            return 0.0, runs[missed]
        speed = kept * factor if missed is None else (kept * missed) ** 0.5 if kept else missed / factor
        runs[speed], factor = play(speed), factor**1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=6000)
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--first-token-target-s", type=float, default=4)
    parser.add_argument("--token-target-s", type=float, default=0.05)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--routers", type=int, nargs="+", default=[1])
    parser.add_argument("--speed", type=float, default=4, help="where each search begins")
    parser.add_argument("--engine", default="tensorrt", help="with pytorch, groups also fetch prefixes")
    args = parser.parse_args()
    trace = read_trace(args.trace, args.requests)
    targets = {"first_token_target_s": args.first_token_target_s, "token_target_s": args.token_target_s}
    settings = Settings.parse({"engine": args.engine, "min_replicas": args.groups, **targets})
    for rule in args.rules:
        for routers in args.routers:

            def play(speed: float, rule: str = rule, routers: int = routers) -> Outcome:
                return simulate(trace.at_speed(speed), settings, RULES[rule], routers)

            speed, outcome = find_speed(play, args.speed)
            first = outcome.summarize()["first_token_s"]
            print(
                f"{rule}, {routers} router(s), simulated: {speed:.2f}x, {outcome.cached:.0%} cached, "
                f"first token p50 {first['p50']:.2f} s, p99 {first['p99']:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
