"""The settings page's tables are generated: `python -m tests.docs.test_settings_page` writes them."""

import json
from pathlib import Path

from pydantic import ByteSize

from stopline.app.control.effects import effect_of
from stopline.app.graph.settings import GROUPS, Settings

PAGE = Path(__file__).parents[2] / "docs/reference/settings.md"


def show(default):
    if default in (None, (), {}):
        return ""
    if isinstance(default, ByteSize):
        return f"`{default.human_readable().replace('.0', '')}`"
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def render():
    lines = [PAGE.read_text().partition("\n## ")[0]]
    for title, section in GROUPS.items():
        lines += [f"## {title}", "", "| Setting | Default | Change | Meaning |", "|---|---|---|---|"]
        lines += [
            f"| `{n}` | {show(f.default)} | {effect_of(n)} | {f.description} |" for n, f in section.items()
        ]
        lines.append("")
    return "\n".join(lines)


def test_the_page_lists_every_setting_as_it_is():
    assert {name for section in GROUPS.values() for name in section} == set(Settings.model_fields)
    assert PAGE.read_text() == render()


if __name__ == "__main__":
    PAGE.write_text(render())
