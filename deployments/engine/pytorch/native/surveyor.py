"""Gets a model's `Blueprint` without bringing transformers' model code into this process."""

import contextlib
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import msgspec

from stopline.deployments import stash
from stopline.deployments.engine.pytorch.native.blueprint import Blueprint
from stopline.deployments.errors import StartupError


def read_blueprint(folder: Path) -> Blueprint:
    """Importing that code takes 140 MiB and several seconds, unless the process has it already."""
    if "transformers.modeling_utils" not in sys.modules:
        return survey_apart(folder)
    from stopline.deployments.engine.pytorch.native.survey import survey

    return survey(folder)


def survey_apart(folder: Path) -> Blueprint:
    """Asks a child process, and keeps its answer."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    config = (folder / "config.json").read_bytes()
    place = stash.find_place(".json", config, version("transformers").encode(), *sources)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(place.read_bytes(), type=Blueprint)
    command = [sys.executable, "-m", f"{__package__}.survey", str(folder)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(command, env=environment, capture_output=True)
    if child.returncode != 0:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        raise StartupError(lines[-1] if lines else f"transformers was killed while it read {folder}.")
    answer = child.stdout.splitlines()[-1]
    stash.keep(place, answer)
    return msgspec.json.decode(answer, type=Blueprint)
