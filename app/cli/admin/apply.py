"""`stopline apply`: makes a running server match a config file."""

import sys
import time
from typing import Any

from stopline.app.cli.admin.client import UnreachableError, call, printable, show_value
from stopline.app.cli.config_file import read_config
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.serving.ray_compat import join_address

_RETRY_FOR_S = 120
_ACTIONS = {
    "live": "changes in place; nothing restarts",
    "roll": "rolls: its groups restart, one at a time",
    "add": "is added",
    "remove": "is removed once its open requests have ended",
    "retry": "has failed to load, and is tried again",
}


def apply(path: str, url: str | None, is_dry_run: bool) -> int:
    """Raises `StartupError`."""
    settings, addresses = read_config(path)
    if url is None:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host := addresses.get("host", "127.0.0.1"), host)
        url = join_address(host, addresses.get("port", 8000))
    operation = call(url, "/admin/apply", {"settings": settings, "dry_run": is_dry_run}, timeout_s=None)
    print("\n".join(describe_changes(operation["changes"])) or "The server already matches.", flush=True)
    if is_dry_run:
        print("Nothing was changed (--dry-run).")
        return 0
    started_at = time.monotonic()
    try:
        operation = _follow(url, operation, started_at)
    except KeyboardInterrupt:
        print("The change goes on; `stopline status` shows it.", file=sys.stderr)
        raise
    if operation["error"]:
        raise StartupError(printable(operation["error"]))
    if operation["changes"]:
        print(f"Applied in {time.monotonic() - started_at:.1f} s.")
    return 0


def describe_changes(changes: list[dict[str, Any]]) -> list[str]:
    lines = []
    for change in changes:
        lines.append(f"{change['model'] or 'The server'} {_ACTIONS[change['action']]}")
        for name, values in change["settings"].items():
            lines.append(f"  {name}: {show_value(values['from'])} -> {show_value(values['to'])}")
    return list(map(printable, lines))


def _follow(url: str, operation: dict[str, Any], started_at: float) -> dict[str, Any]:
    num_shown, heard_at = 0, time.monotonic()
    while True:
        for step in operation["steps"][num_shown:]:
            print(f"[{time.monotonic() - started_at:3.0f} s] {printable(step)}", file=sys.stderr, flush=True)
        num_shown = len(operation["steps"])
        if operation["state"] != "running":
            return operation
        try:
            operation = call(url, f"/admin/changes/{operation['id']}?after={num_shown}")
            heard_at = time.monotonic()
        except UnreachableError:  # an ingress replica may be on its way out
            if time.monotonic() - heard_at > _RETRY_FOR_S:
                raise
            time.sleep(1)
