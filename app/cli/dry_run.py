"""`stopline serve --dry-run`: prints how each engine group would be started, and starts nothing."""

import json
import os
import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stopline.app.graph.preflight import settle
from stopline.app.graph.settings import Settings
from stopline.deployments.engine.mpi import group
from stopline.deployments.engine.mpi.mpirun import Hosts
from stopline.deployments.engine.selection import count_local_gpus
from stopline.deployments.engine.tensorrt import launch
from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.engine.tensorrt.llm import arguments
from stopline.deployments.engine.tensorrt.versions import Release
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError

_ASSUMED_RELEASE = Release("1.2.1")


def dry_run(args: Mapping[str, Any]) -> int:
    """Needs neither a GPU, nor TensorRT-LLM, nor the weights. Raises `StartupError` for a wrong setting."""
    for settings in Settings.parse(args).entries():
        with tempfile.TemporaryDirectory(prefix="stopline-") as folder:
            print(_describe(*settle(settings, has_gpus=count_local_gpus() > 0), Path(folder)))
    return 0


def _describe(settings: Settings, info: ModelInfo, folder: Path) -> str:
    model, engine = settings.part(ModelConfig), settings.backend_part()
    spec = group.make_spec(model, engine, info.max_seq_len, info.vocab_size, folder)
    num_nodes = engine.num_ranks // (engine.ranks_per_node or engine.num_ranks)
    hosts = Hosts([f"NODE{index}" for index in range(num_nodes)], "AGENT") if num_nodes > 1 else None
    command, environment = group.build_call(spec, hosts)
    variables = [
        f"{name}={shlex.quote(value)}" for name, value in environment.items() if os.environ.get(name) != value
    ]
    lines = [f"# {settings.model_names[0]}: {engine.num_ranks} {engine.engine} rank(s) on {engine.device}"]
    lines.append(" \\\n".join([*variables, shlex.join(command)]))
    if isinstance(engine, TensorRTConfig):
        try:
            release, note = launch.find_installed_release(engine), "is installed"
        except StartupError as error:
            release, note = _ASSUMED_RELEASE, f"is assumed: {error}"
        arguments.check_settings(engine, release, info.max_seq_len)
        lines.append(f"\n# The arguments of LLM. TensorRT-LLM {release.version} {note}")
        lines.append(json.dumps(arguments.build_arguments(spec, release), indent=2))
    return "\n".join(lines) + "\n"
