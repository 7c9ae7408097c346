"""Makes `app.x` and `deployments.x` other names for the modules in `stopline`, never second copies.

Only code that imports a short name, and whose project has nothing else by that name, ever loads this.
"""

import importlib
import importlib.util
import pkgutil
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_MOVED = {"app.triton": "app.api.triton"}  # Serve config files name its `grpc.add_servicer`


def forward(name: str) -> list[str]:
    """For the `__init__.py` of a short name. Returns its `__path__`.

    Python prefers us to a project's own folder of that name if the folder has no `__init__.py`. Such
    folders are the path, so that their modules are still found, and found first.
    """
    folders: list[str] = []
    theirs = [each for each in pkgutil.extend_path(folders, name) if not Path(each, "__init__.py").exists()]
    sys.meta_path.insert(0, _Forwarder(name, theirs))
    return theirs


class _Forwarder(Loader):
    def __init__(self, package: str, their_folders: list[str]) -> None:
        self._package = package
        self._their_folders = their_folders

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, *below = name.split(".")
        if package != self._package or not below or below[-1] == "__main__":  # `python -m` runs a file
            return None
        branch = f"{package}.{below[0]}"
        theirs = PathFinder.find_spec(branch, self._their_folders)
        if theirs is not None and theirs.origin is not None:
            return None
        full_name = f"stopline.{_MOVED.get(branch, branch)}{name.removeprefix(branch)}"
        try:
            ours = importlib.util.find_spec(full_name)
        except ModuleNotFoundError:
            return None
        if ours is None:
            return None
        is_package = bool(ours.submodule_search_locations)
        return ModuleSpec(name, self, loader_state=full_name, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
