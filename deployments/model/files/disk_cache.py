"""Files that are slow to make and never change, kept between starts in the user's cache folder."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path


def find_place(suffix: str, *ingredients: bytes) -> Path:
    """Where the file that is made from exactly these belongs."""
    digest = hashlib.sha256(b"\0".join(ingredients)).hexdigest()[:24]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(home, "stopline", digest + suffix)


def keep(place: Path, content: bytes) -> None:
    """Several ranks may do this at once. A read-only home only costs the work again at the next start."""
    with contextlib.suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        draft = place.with_name(uuid.uuid4().hex)
        draft.write_bytes(content)
        draft.replace(place)
