"""The backends by name."""

import importlib
from typing import cast

from deployments.engine.backend import Launcher


def get_launcher(engine: str) -> Launcher:
    return cast(Launcher, importlib.import_module(f"deployments.engine.{engine}.launch"))
