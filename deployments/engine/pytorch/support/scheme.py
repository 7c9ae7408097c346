"""How a checkpoint says that it is quantized, and which of those ways are understood."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import read_json

Json = dict[str, Any]

# For each method, the options that change what the tensors mean, with the values that are understood.
# An option that is unset or empty always is.
_UNDERSTOOD: dict[str, dict[str, tuple[Any, ...]]] = {
    "fp8": {"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0"), "store_dtype": (), "expert_dtype": ("fp8",)},
    "fbgemm_fp8": {},
    "modelopt": {"quant_algo": ("fp8", "fp8_per_channel_per_token")},
    "awq": {
        "bits": (4,),
        "version": ("gemm",),
        "format": ("gemm",),
        "checkpoint_format": ("gemm",),
        "pack_dtype": ("int32",),
        "adapter": (),
        "rotation": (),
    },
    "gptq": {
        "bits": (2, 3, 4, 8),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32",),
        "is_marlin_format": (),
        "adapter": (),
        "rotation": (),
    },
    "compressed-tensors": {
        "format": (
            *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
            *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense"),
        ),
        "transform_config": (),
    },
    "mxfp4": {},
}
_UNAPPLIED = (
    *("activation_scheme", "activation_scale_ub", "input_activations", "output_activations"),
    *("kv_cache_scheme", "kv_cache_quant_algo"),
)
# Some tools keep the description in a file of their own, and leave config.json as it was.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True)
class Scheme:
    method: str
    options: Json

    def check(self, options: Json) -> None:
        for name, understood in _UNDERSTOOD[self.method].items():
            value = options.get(name)
            if value and (value.lower() if isinstance(value, str) else value) not in understood:
                others = f"; it reads {', '.join(map(str, understood))}" if understood else ""
                raise self.refusal(f"{name}={str(value)[:80]}{others}")

    def list_unapplied(self) -> str:
        """What the checkpoint would quantize besides its weights."""
        groups = [
            each for each in (self.options.get("config_groups") or {}).values() if isinstance(each, dict)
        ]
        return " and ".join(
            name for name in _UNAPPLIED if any(each.get(name) for each in (self.options, *groups))
        )

    def refusal(self, what: str) -> StartupError:
        return StartupError(f"The PyTorch engine cannot read a checkpoint in {self.method} with {what}.")


def read_scheme(folder: Path) -> Scheme | None:
    """None if the checkpoint is not quantized. Raises `StartupError` if it is in a way not understood."""
    config = read_json(folder / "config.json")
    options = (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or config.get("compression_config")
    )
    for name, usual in _OWN_FILES.items():
        if not options and (own := read_json(folder / name)):
            options = {"quant_method": usual, **own, **own.get("quantization", {})}
    if not options:
        return None
    method = str(options.get("quant_method") or ("modelopt" if "quant_algo" in options else None)).lower()
    if method not in _UNDERSTOOD:
        raise StartupError(
            f"The PyTorch engine cannot read a checkpoint with quant_method={method}; "
            f"it reads {', '.join(_UNDERSTOOD)}."
        )
    scheme = Scheme(method, options)
    scheme.check(options)
    for group in (options.get("config_groups") or {}).values():
        if method == "compressed-tensors" and isinstance(group, dict):
            scheme.check(group)
    if (sparsity := (options.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise scheme.refusal(f"a sparsity_config in {sparsity}")
    return scheme
