"""The flags that they have beside those of `serve`."""

import argparse
import math
from collections.abc import Callable

from stopline.deployments.messages.config import RoutingConfig

# The settings that change a simulation. The sizes of a group count only for its GPU-hours.
SIMULATED = (
    *("simulated_profile", *RoutingConfig.model_fields, "min_replicas", "max_replicas"),
    *("prefill_replicas", "max_prefill_replicas", "target_requests", "upscale_delay_s", "downscale_delay_s"),
    *("max_batch_size", "max_batch_tokens", "prefix_caching", "max_seq_len", "max_open_requests"),
    *("tensor_parallel_size", "pipeline_parallel_size", "engine", "model"),
)

_TRACE = "Mooncake's JSON lines, Azure's CSV, or a file from `trace_file`. It may be in gzip."
_LENGTHS = {
    "--prompt-tokens": "The length of each prompt.",
    "--output-tokens": "The length of each answer.",
    "--prefix-tokens": "How many of a prompt's first tokens all requests share.",
}


def add_simulate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help=_TRACE)
    _add_shared_flags(parser)
    parser.add_argument(
        "--routing", choices=("ours", "round-robin"), default="ours", help="Default: %(default)s."
    )
    parser.add_argument("--report", metavar="FILE", help="Draw load, groups and latency in this HTML file.")


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", nargs="?", help=_TRACE)
    load = parser.add_argument_group("In place of a trace")
    load.add_argument("--rate", type=_between(float, 1e-3, 1e4), metavar="N", help="Requests a second.")
    for flag, meaning in _LENGTHS.items():
        load.add_argument(flag, type=_between(int, 1, 2**24), metavar="N", help=meaning)
    parser.add_argument(
        "--share",
        type=_between(float, 0.01, 1),
        default=0.9,
        metavar="N",
        help="The share of requests that must keep both targets. Default: %(default)s.",
    )
    _add_shared_flags(parser)


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--speed", type=_between(float, 1e-3, 1e6), default=1.0, metavar="N", help="Play it N times as fast."
    )
    parser.add_argument(
        "--requests", type=_between(int, 1, 10**8), metavar="N", help="Play only the first N."
    )
    parser.add_argument(
        "--routers",
        type=_between(int, 1, 256),
        default=1,
        metavar="N",
        help="How many replicas route, each on its own. Default: %(default)s.",
    )
    parser.add_argument(
        "--like",
        metavar="URL",
        help="Take the step model and the cache size that a running server has found.",
    )
    parser.add_argument(
        "--startup-s",
        type=_between(float, 0, 86_400),
        metavar="N",
        help="How long a new group takes to start. Default: the profile's `startup_s`.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table.")


def _between(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            number = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {number} from {least:g} to {most:,.0f}")
        return value

    return parse
