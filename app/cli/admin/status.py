"""`stopline status`: a running server's models and groups."""

import json
import textwrap
from typing import Any

from stopline.app.cli.admin.client import call, printable, show_value

Json = dict[str, Any]

_COLUMNS = ("GROUP", "NODE", "STATE", "ROLE", "WEIGHTS", "RUNNING", "WAITING", "KV", "HITS", "ADAPTERS")
_MEASURES = {"first_token_s": "first token", "token_s": "later tokens"}
_FINGERPRINT_LENGTH = 19
_SUMMARIZED = ("model", "engine", "device", "served_model_names", "min_replicas", "max_replicas")


def show_status(url: str, as_json: bool) -> int:
    status = call(url, "/admin/status")
    print(json.dumps(status, indent=2) if as_json else render(status))
    return 0


def render(status: Json) -> str:
    lines = []
    for model in status["models"]:
        lines += [*_render_model(model, status["time"]), ""]
    if change := status["change"]:
        outcome = change["error"] or (
            change["steps"][-1] if change["state"] == "running" and change["steps"] else ""
        )
        began = _ago(status["time"] - change["started_at"])
        lines.append(
            f"Last change: {change['kind']}, begun {began}, {change['state']}{outcome and ': '}{outcome}"
        )
    return "\n".join(map(printable, lines)).rstrip()


def _render_model(model: Json, now: float) -> list[str]:
    settings, scaling = model["settings"], model["scaling"]
    fewest, most = settings["min_replicas"], settings["max_replicas"] or max(1, settings["min_replicas"])
    groups = f"{fewest} to {most} groups" if fewest < most else f"{most} group{'s' * (most > 1)}"
    ranks = f"{model['ranks']} rank{'s' * (model['ranks'] > 1)}"
    given = [name for name in model["settings_given"] if name not in _SUMMARIZED]
    facts = {
        "Reason": model["reason"],
        "Model": f"{settings['model']}; {settings['engine']} on {settings['device']}, {groups} of {ranks}",
        "Settings": " ".join(f"{name}={show_value(settings[name])}" for name in given),
        "Latency": "; ".join(
            f"{title} {_render_latency(found, model['targets'][name])}"
            for name, title in _MEASURES.items()
            if (found := model["latency"].get(name))
        ),
        "Scaler": scaling and f"{_ago(now - scaling['at'])}, {scaling['reason']}",
    }
    lines = [f"{model['name']}: {model['state']}"]
    for title, text in facts.items():
        lines += textwrap.wrap(text or "", 120, initial_indent=f"  {title:<10}", subsequent_indent=" " * 12)
    return lines + _tabulate([_COLUMNS, *map(_render_group, model["groups"])]) if model["groups"] else lines


def _render_latency(found: Json, target_s: float) -> str:
    return f"p50 {_time(found['p50'])}, p90 {_time(found['p90'])}, target {_time(target_s)}"


def _render_group(group: Json) -> tuple[str, ...]:
    return (
        *(group[name] for name in ("id", "node", "state", "role")),
        group["weight_version"] or group["weights"][:_FINGERPRINT_LENGTH] or "-",
        *(str(group[name]) for name in ("running", "waiting")),
        f"{group['kv_use']:.0%}",
        "-" if group["hit_rate"] is None else f"{group['hit_rate']:.0%}",
        ", ".join(group["adapters"]) or "-",
    )


def _tabulate(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _ago(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0, seconds):.0f} s ago"
    return f"{seconds / 60:.0f} min ago" if seconds < 7200 else f"{seconds / 3600:.0f} h ago"
