"""Runs a function in a process of its own, which is this module run as a program.

A user's grammar or schema can overflow a library's stack or keep it busy for ever, and a thread cannot be
interrupted. A process can crash or run out of time, and harm nobody.
"""

import importlib
import json
import os
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_MAX_CPU_S = 5
_MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # well below a usual thread's, so that what passes here is safe in an engine


def run_apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """The arguments and the result go as JSON. The function's `ValueError` is raised here."""
    child = subprocess.run(
        [sys.executable, "-m", __name__, function.__module__, function.__name__],
        input=json.dumps(arguments),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        cwd="/",
        capture_output=True,
        text=True,
    )
    if child.returncode < 0:
        raise ValueError("it is too deeply nested or too costly to compile")
    if child.returncode:
        raise RuntimeError(f"{function.__name__} failed: {child.stderr}")
    result, problem = json.loads(child.stdout)
    if problem is not None:
        raise ValueError(problem if len(problem) <= 300 else f"{problem[:150]} ... {problem[-150:]}")
    return result


def _call(function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, str | None]:
    try:
        return function(*arguments), None
    except (RecursionError, MemoryError):
        return None, "it is too deeply nested or too costly to compile"
    except ValueError as error:
        return None, str(error)


def _main(module: str, name: str) -> None:
    limits = {
        resource.RLIMIT_CPU: _MAX_CPU_S,
        resource.RLIMIT_DATA: _MAX_MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    function = getattr(importlib.import_module(module), name)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_call, function, json.load(sys.stdin)).result(), sys.stdout)


if __name__ == "__main__":
    _main(*sys.argv[1:])
