"""Stopline: `serve run app:build`. `build` is the public surface; the modules are internal."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Mapping

    from ray.serve import Application

__all__ = ["build"]


def build(args: "Mapping[str, Any]") -> "Application":
    """The Serve application. `args` holds the settings, as strings or as values; see docs/settings.md."""
    from app import graph  # Ray is slow to import, and the APIs and the command line load without it

    return graph.build(args)
