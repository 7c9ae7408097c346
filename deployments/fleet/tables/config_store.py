"""The newest state of each graph that runs in an application, for its replicas to follow."""

import asyncio
import contextlib

_WATCH_S = 6.0
_NUM_KEPT = 8  # builds; a replica puts back its own if that is missing


class ConfigStore:
    """It holds bytes, and so needs none of the code that reads them."""

    def __init__(self) -> None:
        self._builds: dict[str, tuple[int, dict[str, bytes]]] = {}
        self._changed = asyncio.Event()

    def publish(self, build: str, version: int, values: dict[str, bytes]) -> bool:
        """False if a newer version is here."""
        if version < self._builds.get(build, (0,))[0]:
            return False
        self._builds.pop(build, None)
        self._builds[build] = version, values
        if len(self._builds) > _NUM_KEPT:
            del self._builds[next(iter(self._builds))]
        self._changed.set()
        self._changed = asyncio.Event()
        return True

    async def watch(self, build: str, key: str, known_version: int) -> tuple[int, bytes | None]:
        """Waits a while for another version. With nothing published, that is 0."""
        if self._builds.get(build, (0,))[0] == known_version:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WATCH_S)
        version, values = self._builds.get(build, (0, {}))
        return version, None if version == known_version else values.get(key)
