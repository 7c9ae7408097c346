"""Runs in every Python that the tests start. Those spend most of their time on imports, which this trims."""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder

# A plain install on CPU has none of these. Ray and transformers import each one that they find.
ONLY_FOR_TESTS = ("accelerate", "datasets", "pandas", "peft", "pyarrow", "scipy", "sklearn", "triton")


def cache_on_disk(scan):
    """At each import, transformers reads the source of all its models to learn their names."""
    import pickle
    import zlib
    from pathlib import Path

    def cached(path):
        if not str(path).endswith(("transformers/models", "transformers/models/__init__.py")):
            return scan(path)
        folder = Path(str(path).removesuffix("/__init__.py"))
        key = zlib.crc32(f"{folder} {folder.stat().st_mtime_ns}".encode())
        file = Path(__file__).parent / "__pycache__" / f"transformers-{key:x}.pickle"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(scan(path)))
            draft.replace(file)
        return pickle.loads(file.read_bytes())

    return cached


class CachedModelScan:
    """An import hook that puts `cache_on_disk` in place."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            if scan := getattr(module, "create_import_structure_from_path", None):
                module.create_import_structure_from_path = cache_on_disk(scan)

        spec.loader.exec_module = execute_and_patch
        return spec


gc.set_threshold(100_000)  # collections would take a third of the imports' time
sys.meta_path.insert(0, CachedModelScan)

# pytest's own processes need them, and so do the engines on a machine with a GPU.
if "PYTEST_CURRENT_TEST" in os.environ and os.environ.get("TRITON_INTERPRET") == "1":
    sys.modules.update(dict.fromkeys(ONLY_FOR_TESTS))
    atexit.register(gc.freeze)  # spares the exit a last collection
