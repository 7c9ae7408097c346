"""Builds the fastest kernels for this processor, and trusts them once they match the portable ones."""

import contextlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Library
from stopline.deployments.engine.pytorch.kernels.cpu.probe import find_difference
from stopline.deployments.model.files import disk_cache

logger = logging.getLogger(__name__)

PORTABLE = "portable"
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The features that each needs, fastest first.
INSTRUCTION_SETS = {
    "AMX": (*_AVX512, "avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"),
    "AVX-512 BF16": (*_AVX512, "avx512vnni", "avx512bf16"),
    "AVX-512 VNNI": (*_AVX512, "avx512vnni"),
    "AVX-512": _AVX512,
    "AVX-VNNI": (*_AVX2, "avxvnni"),
    "AVX2": _AVX2,
    PORTABLE: (),
}

_SOURCES = Path(__file__).with_name("csrc")
# Linking against libgomp by name finds the copy that torch has loaded, so both use one pool of threads.
_FLAGS = ("-std=gnu11", "-O3", "-fno-math-errno", "-ffp-contract=off", "-fopenmp", "-fPIC", "-shared")


class _WrongResultsError(Exception):
    pass


def load_library() -> Library | None:
    """None, with a warning, if the compiler that `CC` names cannot build any."""
    return _choose(_find_compiler())


def list_instruction_sets() -> list[str]:
    """Those that both the processor and the compiler have."""
    macros = _describe_machine(_find_compiler()).split()
    return [
        name
        for name, features in INSTRUCTION_SETS.items()
        if all(f"__{feature.upper()}__".replace("-", "_") in macros for feature in features)
    ]


def build_library(name: str) -> Library:
    """It is kept for later starts only after it has passed the comparison on this kind of machine."""
    compiler, features = _find_compiler(), INSTRUCTION_SETS[name]
    tuning = ["-mtune=native", "-mprefer-vector-width=512"] if features else []
    command = [*shlex.split(compiler), *(f"-m{feature}" for feature in features), *tuning, *_FLAGS]
    sources = (path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))
    machine = _describe_machine(compiler).encode()
    place = disk_cache.find_place(".so", shlex.join(command).encode(), machine, *sources)
    with contextlib.suppress(OSError):
        return Library(place, name)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, place.name)
        _run([*command, *map(str, _SOURCES.glob("*.c")), "-lm", "-o", str(built)])
        library = Library(built, name)
        if name != PORTABLE and (difference := find_difference(library, build_library(PORTABLE))):
            raise _WrongResultsError(f"they differ from the portable ones in {difference}")
        disk_cache.keep(place, built.read_bytes())
        return library


@cache
def _choose(compiler: str) -> Library | None:
    try:
        for name in list_instruction_sets()[:-1]:
            try:
                return build_library(name)
            except (subprocess.CalledProcessError, _WrongResultsError) as error:
                logger.warning("The %s kernels are not used: %s", name, _explain(error))
        return build_library(PORTABLE)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning(
            "The CPU engine is several times faster with a C compiler that has OpenMP: %s", _explain(error)
        )
        return None


def _find_compiler() -> str:
    return os.environ.get("CC") or "cc"


@cache
def _describe_machine(compiler: str) -> str:
    """The predefined macros, which name the compiler, the processor and the features that are enabled."""
    this_machine = ["-march=native"] if platform.machine() == "x86_64" else []
    return _run([*shlex.split(compiler), *this_machine, "-dM", "-E", "-xc", os.devnull])


def _run(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stdout


def _explain(error: Exception) -> str:
    return getattr(error, "stderr", "").strip() or str(error)
