"""The stages of the graph."""

import pkgutil
from pathlib import Path


def find_project_folders(name: str) -> list[str]:
    """The `__path__` of `app` or `deployments`, where Python has found ours under that bare name.

    It prefers ours to a project's own folder that has no `__init__.py`. This leaves every submodule to such
    folders.
    """
    found: list[str] = []
    return [each for each in pkgutil.extend_path(found, name) if not Path(each, "__init__.py").exists()]


if __name__ == "deployments":
    __path__ = find_project_folders(__name__)
