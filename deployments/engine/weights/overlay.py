"""Shows a checkpoint to the ranks as a folder of links: its safetensors, and the served model's other files.

So every backend loads it like any model, and none reads a configuration, a pickle or code that came with it.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.control import Weights
from stopline.deployments.model.files import locating


def _choose_root() -> Path:
    return Path(tempfile.gettempdir(), f"stopline-weights-{secrets.token_hex(8)}")


@dataclass(frozen=True)
class Overlays:
    """One group's, which have the same paths on each of its nodes."""

    model: ModelConfig
    root: Path = field(default_factory=_choose_root)

    def configure(self, weights: Weights) -> ModelConfig:
        """The model's settings, for ranks that are to load `weights`."""
        if not weights.folder:
            return self.model
        tokenizer = self.model.tokenizer if locating.has_separate_tokenizer(self.model) else None
        folder = str(self.root / weights.fingerprint)
        return self.model.model_copy(update={"model": folder, "revision": None, "tokenizer": tokenizer})

    def lay_out(self, wanted: Sequence[Weights]) -> None:
        """Makes those that this node lacks, and removes all others."""
        by_name = {weights.fingerprint: weights for weights in wanted if weights.folder}
        if not by_name:
            shutil.rmtree(self.root, ignore_errors=True)
            return
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        for folder in self.root.iterdir():
            if by_name.pop(folder.name, None) is None:
                shutil.rmtree(folder)
        for name, weights in by_name.items():
            links = self._list_small_files() | {each: Path(weights.folder, each) for each in weights.digests}
            for link, target in links.items():
                (path := self.root / name / link).parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(os.path.realpath(target))

    def _list_small_files(self) -> dict[str, Path]:
        snapshot, trusts = locating.open_model(self.model), self.model.trust_remote_code
        names = locating.list_model_files(snapshot, trusts) + locating.list_tokenizer_files(snapshot, trusts)
        return {name: path for name in names if (path := snapshot.folder / name).is_file()}
