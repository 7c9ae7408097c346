"""What adapter_config.json says of each module, by PEFT's rules, and what in it we cannot apply."""

import json
import math
import time
from typing import Any

import msgspec
import regex

from stopline.deployments.engine.lora.files import CONFIG, AdapterError
from stopline.deployments.messages.errors import one_line

_MATCHING_S = 5.0  # for all of an adapter's patterns together

_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules in place of the model's",
    "trainable_token_indices": "trained rows of the embedding",
    "target_parameters": "updates to bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias on lora_B",
}
# Each new variant of LoRA has an option `use_...` or `..._config`. These leave the arithmetic as it is.
_HARMLESS = {"use_rslora", "eva_config", "megatron_config", "runtime_config"}
_HARMLESS |= {"loftq_config", "corda_config", "astra_config", "lora_ga_config"}  # the initialization decides
# The others, such as PiSSA, subtract from the base weights, and the files do not hold what.
_PLAIN_INITIALIZATIONS = {"true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"}


class PeftConfig(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    ensure_weight_tying: bool | None = False
    base_model_name_or_path: str | None = None


def parse_config(content: bytes) -> PeftConfig:
    try:
        options = msgspec.convert(json.loads(content), dict[str, Any])
        _refuse_variants(options)
        return msgspec.convert(options, PeftConfig)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise AdapterError(f"its {CONFIG} is not valid: {one_line(error)}") from None


def _refuse_variants(options: dict[str, Any]) -> None:
    if (kind := str(options.get("peft_type") or "LORA")).upper() != "LORA":
        raise AdapterError(f"its peft_type is {kind:.40}, and only LORA is supported")
    for name, value in options.items():
        if value and name in _REFUSED:
            raise AdapterError(f"{name} ({_REFUSED[name]}) is not supported")
        if value and name not in _HARMLESS and (name.startswith("use_") or name.endswith("_config")):
            raise AdapterError(f"{name:.64} is not supported")
    if (bias := options.get("bias") or "none") != "none":
        raise AdapterError(f"bias={bias!s:.40} (trained biases) is not supported")
    if (start := str(options.get("init_lora_weights"))).lower() not in _PLAIN_INITIALIZATIONS:
        raise AdapterError(
            f"init_lora_weights={start:.40} changes the base weights; "
            "save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )


class Matcher:
    """Paths are those of the model that the adapter was trained on."""

    def __init__(self, config: PeftConfig) -> None:
        self._config = config
        self._ends_at = time.monotonic() + _MATCHING_S
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def is_target(self, path: str) -> bool:
        """PEFT ignores the tensors of any other module."""
        config = self._config
        targets, layers = config.target_modules, config.layers_to_transform
        if config.exclude_modules and self._selects(config.exclude_modules, path):
            return False
        index = next((int(part) for part in path.split(".") if part.isdecimal() and len(part) < 9), None)
        if index is None and config.ensure_weight_tying:  # a tied head is no target, yet has the update
            return True
        if isinstance(targets, list) and path not in targets and layers not in (None, []):
            is_in_layers = index in (layers if isinstance(layers, list) else [layers])
            return is_in_layers and self._selects(targets, path)
        return targets is None or targets == "all-linear" or self._selects(targets, path)

    def rank(self, path: str) -> int:
        return int(self._look_up(self._config.rank_pattern, path, self._config.r))

    def scale(self, path: str, rank: int) -> float:
        alpha = self._look_up(self._config.alpha_pattern, path, self._config.lora_alpha)
        return alpha / (math.sqrt(rank) if self._config.use_rslora else rank)

    def _selects(self, modules: list[str] | str, path: str) -> bool:
        if isinstance(modules, str):
            return self._matches(modules, path)
        parts = path.split(".")
        return any(".".join(parts[start:]) in modules for start in range(len(parts)))

    def _look_up(self, patterns: dict[str, Any] | None, path: str, default: float) -> float:
        for pattern, value in (patterns or {}).items():
            if self._matches(rf"(.*\.)?({pattern})", path):
                return value
        return default

    def _matches(self, pattern: str, path: str) -> bool:
        try:
            if (left_s := self._ends_at - time.monotonic()) <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                self._compiled[pattern] = regex.compile(pattern)
            return self._compiled[pattern].fullmatch(path, timeout=left_s, concurrent=True) is not None
        except TimeoutError:
            raise AdapterError(f"its patterns take over {_MATCHING_S:g} s to match") from None
        except (regex.error, RecursionError) as error:
            raise AdapterError(f"its pattern {pattern!r:.100} is not valid: {one_line(error)}") from None
