"""Starts a Ray cluster that keeps to this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

# Ray reads these when it is imported.
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, on any system: the node is 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def no_cloud_lookup() -> Iterator[dict[str, str]]:
    """Variables under which Ray starts without asking the cloud metadata addresses who hosts it.

    Only a launcher's `~/ray_bootstrap_config.yaml` stops that, so Ray gets a home folder with one. Its other
    entries link to the real home's, where caches and credentials are.
    """
    with TemporaryDirectory(prefix="stopline-home-") as folder:
        home = Path(folder)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        for entry in Path.home().glob("*"):
            if not os.path.lexists(home / entry.name):
                (home / entry.name).symlink_to(entry)
        yield {"HOME": folder}
