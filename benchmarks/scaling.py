"""The scaler, simulated: a day whose rate swings from 1 to 5, and a bursty trace beside the rule of 0.1.

python -m benchmarks.scaling day [--hours 24]
python -m benchmarks.scaling bursts AzureLLMInferenceTrace_code.csv
"""

import argparse
import functools
import itertools
import math
import random
import sys
from collections import deque

from stopline.app.graph.settings import Settings
from stopline.app.simulation.outcome import Outcome
from stopline.app.simulation.replay import simulate
from stopline.deployments.engine.simulated.config import PROFILES
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.scaler import DeploymentSize, Scaler
from stopline.deployments.fleet.traces.reading import read_trace
from stopline.deployments.fleet.traces.trace import Trace, TracedRequest

# The 70B's is fitted to NVIDIA's published throughputs for Llama 3.3 70B in FP8 on two H100s.
GROUPS = {
    "8b": PROFILES["llama-8b-h100"].model_dump(),
    "70b": {
        "base_ms": 18.3,
        "prefill_token_ms": 0.0696,
        "attended_pair_ms": 5.28e-6,
        "decode_sequence_ms": 0.0693,
        "context_token_ms": 5.7e-6,
        "kv_tokens": 480_000,
    },
}
STARTUP_S = 90
SHARE = 0.9


class OpenRequestsRule(Scaler):
    """Serve's own policy with the options of release 0.1, and without the 10 s that its reports took."""

    def __init__(self, rules: ScalingRules) -> None:
        super().__init__(rules)
        self._open: deque[float] = deque(maxlen=11)
        self._trend, self._since = 0, 0.0

    def decide(self, counts: DeploymentSize, now: float, max_useful: float = math.inf) -> int:
        rules, heard, self._heard = self.rules, self._heard, {}
        self._open.append(sum(sample.open_s for [sample] in heard.values()))
        wanted = math.ceil(sum(self._open) / len(self._open) / rules.target_requests)
        if (trend := (wanted > counts.ordered) - (wanted < counts.ordered)) != self._trend:
            self._trend, self._since = trend, now
        if now - self._since < (rules.upscale_delay_s if trend > 0 else rules.downscale_delay_s):
            return counts.ordered
        self._trend = 0
        return min(max(wanted, rules.min_replicas), rules.max_replicas)


def make_day(hours: float, peak_rate: float, prompt_tokens: int, output_tokens: int, seed: int) -> Trace:
    """Poisson arrivals on a sine, from a fifth of the peak and back. Lengths vary about their means."""
    rng, at_s, arrivals = random.Random(seed), 0.0, []
    while at_s < hours * 3600:
        if rng.random() < 0.6 - 0.4 * math.cos(2 * math.pi * at_s / hours / 3600):
            prompt = min(rng.lognormvariate(-0.18, 0.6), 4) * prompt_tokens
            arrivals.append(
                TracedRequest(at_s, math.ceil(prompt), math.ceil(rng.expovariate(1 / output_tokens)))
            )
        at_s += rng.expovariate(peak_rate)
    return Trace(arrivals)


def run(trace: Trace, options: argparse.Namespace, make_scaler=Scaler, **settings) -> Outcome:
    profile = GROUPS[options.group] | {"startup_s": STARTUP_S}
    targets = {"first_token_target_s": options.first_token_target_s, "token_target_s": options.token_target_s}
    settings = {"simulated_profile": profile, "max_replicas": options.max_replicas} | targets | settings
    return simulate(trace, Settings.parse(settings), make_scaler=make_scaler)


def show(name: str, outcome: Outcome) -> None:
    held = [each.held for each in outcome.decoders.counts]
    starts = sum(max(0, after - before) for before, after in itertools.pairwise(held))
    print(
        f"{name:<22} within {outcome.within_targets:.1%}, worst ten minutes {outcome.worst_window:.1%}, "
        f"{outcome.gpu_hours:.2f} group-hours, {min(held)} to {max(held)} groups, {starts} starts",
        flush=True,
    )


def day(options: argparse.Namespace) -> bool:
    trace = make_day(
        options.hours, options.peak_rate, options.prompt_tokens, options.output_tokens, options.seed
    )
    # A fixed fleet that holds the busiest twelfth of the day holds the rest.
    start_s, end_s = (options.hours * 3600 * share for share in (11 / 24, 13 / 24))
    peak = Trace(
        [each._replace(at_s=each.at_s - start_s) for each in trace.arrivals if start_s <= each.at_s < end_s]
    )
    show("scaled", scaled := run(trace, options, min_replicas=options.min_replicas))
    count = max(1, scaled.decoders.extent[1] - 1)

    @functools.cache
    def holds(count: int) -> bool:
        show(
            f"{count} fixed, at the peak",
            outcome := run(peak, options, min_replicas=count, max_replicas=count),
        )
        return outcome.worst_window >= SHARE

    while count > 1 and holds(count - 1):
        count -= 1
    while not holds(count):
        count += 1
    ratio = scaled.gpu_hours / (count * scaled.duration_s / 3600)
    print(f"Simulated, {len(trace.arrivals):,} requests: {ratio:.3f} of {count} groups' hours (target 0.75)")
    return ratio <= 0.75 and scaled.worst_window >= SHARE


def bursts(options: argparse.Namespace) -> bool:
    trace = read_trace(options.trace).at_speed(options.speed)
    show("ours", ours := run(trace, options))
    rivals = []
    for target in options.target_requests:
        show(
            f"target_requests={target:g}",
            rival := run(trace, options, OpenRequestsRule, target_requests=target),
        )
        rivals.append(rival)
    # The cheapest that holds, or else the one that comes nearest.
    best = max(rivals, key=lambda each: (min(each.within_targets, SHARE), -each.gpu_hours))
    show("Simulated; the best", best)
    return ours.within_targets >= best.within_targets and ours.gpu_hours <= best.gpu_hours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for command in (day, bursts):
        own = commands.add_parser(command.__name__)
        own.set_defaults(command=command)
        own.add_argument("--group", choices=GROUPS, default="70b")
        own.add_argument("--max-replicas", type=int, default=16)
        own.add_argument("--first-token-target-s", type=float, default=8 if command is day else None)
        own.add_argument("--token-target-s", type=float)
        if command is day:
            own.add_argument("--hours", type=float, default=24)
            own.add_argument("--peak-rate", type=float, default=3.5)
            own.add_argument("--prompt-tokens", type=int, default=10_000)
            own.add_argument("--output-tokens", type=int, default=200)
            own.add_argument("--min-replicas", type=int, default=2)
            own.add_argument("--seed", type=int, default=0)
        else:
            own.add_argument("trace")
            own.add_argument("--speed", type=float, default=1)
            own.add_argument("--target-requests", type=float, nargs="+", default=[0.25, 1, 2, 4, 8, 48])
    options = parser.parse_args()
    return 0 if options.command(options) else 1


if __name__ == "__main__":
    sys.exit(main())
