"""Every engine group's latest word on itself, from the start of its load to its exit."""

import time

from stopline.deployments.messages.status import GroupStatus

POST_EVERY_S = 1.0
_SILENT_S = 8.0
_FAILURE_KEPT_S = 60.0  # such a group exits at once, and someone should see why


class GroupTable:
    def __init__(self) -> None:
        self._groups: dict[str, tuple[GroupStatus, float]] = {}

    def post(self, group: GroupStatus, is_last: bool) -> None:
        kept_s = _FAILURE_KEPT_S if group.failure else 0 if is_last else _SILENT_S
        if group.id not in self._groups:
            self.read()  # or without a reader the dead would pile up
        self._groups[group.id] = group, time.monotonic() + kept_s

    def read(self) -> list[GroupStatus]:
        now = time.monotonic()
        self._groups = {name: entry for name, entry in self._groups.items() if entry[1] > now}
        return sorted((group for group, _ in self._groups.values()), key=lambda group: group.started_at)
