"""Folders and files that only their owner can read, whatever the umask."""

import os
from pathlib import Path


def make_folder(folder: Path) -> None:
    """One that exists keeps its mode."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def opener(path: str, flags: int) -> int:
    """For `open`."""
    return os.open(path, flags, 0o600)
