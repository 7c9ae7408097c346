"""What transformers' code makes of a config.json, as plain data."""

import contextlib
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from stopline.deployments.engine.pytorch import stash
from stopline.deployments.engine.pytorch.attention import Scoring
from stopline.deployments.errors import StartupError


class Arithmetic(Struct, frozen=True):
    """What the fused stack needs to compute as transformers' layers would."""

    activation: str
    norm_epsilon: float
    scorings: list[Scoring]  # by layer
    rotaries: list[tuple[float, ...]]  # by layer: a scale, and then the frequencies


class Blueprint(Struct, frozen=True, kw_only=True):
    config: dict[str, Any]  # with its defaults filled in
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    is_tied: bool
    embedding: str  # the name of its weight
    shapes: dict[str, list[int]]  # of every tensor but the output head
    arithmetic: Arithmetic | None  # for an architecture with a `Fusion`


def read_blueprint(folder: Path, apart: bool) -> Blueprint:
    """With `apart`, transformers runs in a child process, and its answer is kept.

    Importing its model code takes 140 MiB and several seconds, which a rank on the fused stack is spared.
    """
    if not apart:
        from stopline.deployments.engine.pytorch.survey import survey

        return survey(folder)
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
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
