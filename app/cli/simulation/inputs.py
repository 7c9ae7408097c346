"""Turns the flags into the settings and the trace to simulate."""

import argparse
import statistics
import sys
from collections.abc import Mapping
from typing import Any

from stopline.app.cli.admin.client import call
from stopline.app.cli.simulation.flags import SIMULATED
from stopline.app.graph.settings import Settings
from stopline.deployments.fleet.traces.reading import read_trace
from stopline.deployments.fleet.traces.trace import Trace
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.errors import StartupError

_FROM_SERVER = ("engine", "max_seq_len", "prefix_caching", "tensor_parallel_size", "pipeline_parallel_size")


def read_settings(options: argparse.Namespace, given: Mapping[str, Any]) -> Settings:
    """Raises `StartupError`. Names those that it cannot simulate."""
    if options.like:
        if "simulated_profile" in given:
            raise StartupError("give either --like or --simulated-profile")
        given = _ask_server(options.like, given.get("model")) | dict(given)
    settings = Settings.parse(given)
    entries = [
        each for each in settings.entries() if not settings.models or settings.model in each.model_names
    ]
    if len(entries := entries or settings.entries()) > 1:
        names = [each.model_names[0] for each in entries]
        raise StartupError(f"the settings are for {names}: choose one with --model")
    [settings] = entries
    if unused := sorted(settings.model_fields_set - {*SIMULATED, "models", "served_model_names"}):
        print(f"stopline: these settings are not simulated: {', '.join(unused)}", file=sys.stderr)
    if options.startup_s is None:
        return settings
    profile = settings.profile.model_copy(update={"startup_s": options.startup_s})
    return settings.model_copy(update={"simulated_profile": profile})


def load_trace(options: argparse.Namespace, settings: Settings) -> Trace:
    model = settings.model_names[0] if {"model", "served_model_names"} & settings.model_fields_set else None
    return read_trace(options.trace, options.requests, model).at_speed(options.speed)


def name_profile(options: argparse.Namespace, given: Mapping[str, Any]) -> str:
    if options.like:
        return f"the step model of {options.like}"
    name = str(given.get("simulated_profile", Settings.model_fields["simulated_profile"].default))
    return "the given profile" if "{" in name else name


def _ask_server(url: str, name: str | None) -> dict[str, Any]:
    """The settings of a simulated group that is like the server's."""
    try:
        models = call(url, "/admin/status")["models"]
        models = [each for each in models if each["name"] == name] if name else models
        if len(models := [each for each in models if each["task"] == "generate"]) != 1:
            count = f"{len(models)} models that generate"
            raise StartupError(f"{url} has no model {name!r}" if name else f"{url} has {count}: give --model")
        [model] = models
        if not (groups := [each for each in model["groups"] if each["step_model"]]):
            raise StartupError(f"no group of {url} has timed its steps yet: send it some requests first")
        # A prefill group never decodes, and a decoding one beside it may have read only short prompts.
        roles = {each["role"] for each in groups}
        profile = {
            price: max(
                statistics.median(each["step_model"][price] for each in groups if each["role"] == role)
                for role in roles
            )
            for price in groups[0]["step_model"]
        }
        if kv_tokens := max(each["kv_tokens"] for each in groups):
            profile["kv_tokens"] = kv_tokens
        own = {key: model["settings"][key] for key in (*_FROM_SERVER, *RoutingConfig.model_fields)}
        batch = {key: groups[0][key] for key in ("max_batch_size", "max_batch_tokens")}
        return {key: value for key, value in (own | batch).items() if value is not None} | {
            "simulated_profile": profile
        }
    except (LookupError, TypeError):
        raise StartupError(f"{url} does not answer as a Stopline server does") from None
