"""Builds and loads the kernels, and mirrors their structs."""

import contextlib
import ctypes
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from stopline.deployments.engine.pytorch import stash

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_THIS_MACHINE = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
# Linking against libgomp by name finds the copy that torch has loaded, so both use one pool of threads.
_FLAGS = ("-std=gnu11", "-O3", "-fno-math-errno", "-fopenmp", "-fPIC", "-Wall")


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "panels bias"), (c_int, "format num_outputs num_inputs"))


class Rows(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride"), (c_void_p, "groups"))


class Batch(Structure):
    _fields_ = _fields(
        (c_void_p, "token_ids positions tables blocks logit_rows tiles"),
        (c_int, "num_tokens num_logits num_tiles"),
    )


class Attention(Structure):
    _fields_ = _fields(
        (c_void_p, "keys values"),
        (c_int, "num_blocks num_heads num_kv_heads head_size window"),
        (c_float, "scale softcap"),
    )


class Layer(Structure):
    _fields_ = _fields(
        (Matrix * 3, "qkv"),
        (Matrix * 2, "gate_up"),
        (Matrix, "output down"),
        (c_int, "num_qkv num_gate_up"),
        (c_void_p, "before_attention after_attention before_mlp after_mlp query_norm key_norm"),
        (Attention, "attention"),
        (c_int, "rotary"),
    )


SumUpdate = ctypes.CFUNCTYPE(None, c_int)


class Stack(Structure):
    _fields_ = _fields(
        (ctypes.POINTER(Layer), "layers"),
        (c_void_p, "final_norm rotaries"),
        (Matrix, "embedding head"),
        (c_int, "num_layers first_token_id activation num_rotaries rotary_size interleaves_rotary"),
        (c_float, "embedding_scale epsilon"),
        (SumUpdate, "sum_update"),
    )


class Activations(Structure):
    _fields_ = _fields((Rows, "residual normed qkv attended gate_up activated update logits turns"))


class Library:
    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))

        def function(name: str, *arguments: Any) -> Any:
            types = [ctypes.POINTER(kind) if issubclass(kind, Structure) else kind for kind in arguments]
            return ctypes.CFUNCTYPE(None, *types)((name, library))

        self.panel_size = c_int.in_dll(library, "panel_size").value
        self.tile_rows = c_int.in_dll(library, "tile_rows").value
        self.unpack_row = function("unpack_row", Matrix, c_int, c_void_p)
        self.linear = function("linear", Matrix, Rows, c_int, Rows)
        self.attend = function("attend", Attention, Batch, Rows, Rows)
        self.forward = function("forward", Stack, Batch, Activations)


def load_library(target: str = _THIS_MACHINE) -> Library | None:
    """None, with a warning, if the compiler that `CC` names cannot build it."""
    return _load(os.environ.get("CC") or "cc", target)


@cache
def _load(compiler: str, target: str) -> Library | None:
    try:
        return _build([*shlex.split(compiler), *target.split(), *_FLAGS])
    except (OSError, subprocess.CalledProcessError) as error:
        details = getattr(error, "stderr", b"").decode(errors="replace").strip() or error
        logger.warning(
            "The CPU engine is several times faster with a C compiler that has OpenMP: %s", details
        )
        return None


def _build(command: list[str]) -> Library:
    # The predefined macros name the compiler and the instruction sets, so unlike machines can share a home.
    macros = subprocess.run(
        [*command, "-dM", "-E", "-xc", os.devnull], capture_output=True, check=True
    ).stdout
    sources = (path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))
    place = stash.find_place(".so", shlex.join(command).encode(), macros, *sources)
    with contextlib.suppress(OSError):
        return Library(place)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, place.name)
        files = _SOURCES.glob("*.c")
        subprocess.run([*command, "-shared", *files, "-lm", "-o", built], capture_output=True, check=True)
        stash.keep(place, built.read_bytes())
        return Library(place if place.exists() else built)
