"""Simulated: the load that eight groups hold, mixed and with some only reading prompts.

python -m benchmarks.splitting conversation_trace.jsonl
"""

import argparse
import contextlib
import sys

from stopline.app.graph.settings import Settings
from stopline.app.simulation.replay import simulate
from stopline.deployments.fleet.traces.reading import read_trace
from stopline.deployments.fleet.traces.trace import Trace

SHARE = 0.9
TARGET = 1.3
SPEED_STEP = 0.1


class TooManyMissesError(Exception):
    pass


def holds(trace: Trace, settings: Settings) -> bool:
    num_spare = (1 - SHARE) * len(trace.arrivals)

    def on_end(is_within: bool) -> None:
        nonlocal num_spare
        if (num_spare := num_spare - (not is_within)) < 0:
            raise TooManyMissesError

    with contextlib.suppress(TooManyMissesError):
        simulate(trace, settings, on_end=on_end)
    return num_spare >= 0


def find_speed(trace: Trace, settings: Settings, least: float, most: float) -> float:
    """The highest that holds, by bisection. `least` if none above it does."""
    low, high = round(least / SPEED_STEP), round(most / SPEED_STEP)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(trace.at_speed(middle * SPEED_STEP), settings) else (low, middle)
    return low * SPEED_STEP


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--requests", type=int, default=6000)
    parser.add_argument("--token-target-s", type=float, default=0.02)
    parser.add_argument("--prefill", type=int, nargs="+", default=[4, 5, 6], help="groups, of the eight")
    parser.add_argument("--speeds", type=float, nargs=2, default=[1, 7.4], help="between which to search")
    options = parser.parse_args()
    trace, speeds = read_trace(options.trace, options.requests), {}
    for count in (0, *options.prefill):
        targets = {"first_token_target_s": 4, "token_target_s": options.token_target_s}
        settings = Settings.parse({"min_replicas": 8 - count, "prefill_replicas": count, **targets})
        speeds[count] = find_speed(trace, settings, *options.speeds)
        print(f"{8 - count} decoding + {count} prefill: {speeds[count]:.1f}x", flush=True)
    ratio = max(speeds[count] for count in options.prefill) / speeds[0]
    print(f"Simulated: the best split holds {ratio:.2f} of the mixed groups' load (target {TARGET})")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
