"""The supported versions of TensorRT-LLM, and all that differs between them."""

from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from stopline.deployments.errors import StartupError


@dataclass(frozen=True)
class Release:
    name: str
    runs_prebuilt_engines: bool
    # Before 1.3 an entry of logprobs may hold the likeliest tokens alone, and not the one that it is for.
    scores_unlikely_tokens: bool


V1_2 = Release("1.2", runs_prebuilt_engines=True, scores_unlikely_tokens=False)
V1_3 = Release("1.3", runs_prebuilt_engines=False, scores_unlikely_tokens=True)


def find_release(version: str) -> Release:
    numbers = Version(version).release
    if (1, 2, 1) <= numbers < (1, 3):
        return V1_2
    if numbers[:2] == (1, 3):
        return V1_3
    raise StartupError(f"TensorRT-LLM {version} is not supported: install 1.2.1 or a 1.3 release")


# The rest changed between release candidates, so we ask the library and not its version.


def speculative_argument(settings: dict[str, Any], base_class: Any) -> Any:
    """`speculative_config` as `LLM` takes it. `base_class` is the library's `DecodingBaseConfig`."""
    settings = dict(settings)
    if "allow_advanced_sampling" in base_class.model_fields:
        settings["allow_advanced_sampling"] = True  # or else some modes are greedy whatever was asked
    return base_class.from_dict(settings) if hasattr(base_class, "from_dict") else settings


def picks_own_port(launcher_script: str) -> bool:
    """Older launchers ignore the address that they are given, and take the first free TCP port."""
    return "ipc://" not in launcher_script
