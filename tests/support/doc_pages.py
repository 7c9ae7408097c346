"""The manual's pages and their fenced examples, so that tests run what readers copy."""

import functools
import io
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
HTTP_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):8000")

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_OUTPUT = re.compile(r"\s*```json\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_OUTPUT_FIELD = re.compile(r"\s*The reply's `(\w+)` is `(.*?)`")


@dataclass(frozen=True)
class Example:
    place: str
    language: str
    code: str
    shown: str | None  # fields of its reply as JSON, if the page gives them right below it


def find_examples(*pages):
    for page in pages:
        text = page.read_text()
        for fence in _FENCE.finditer(text):
            line = text.count("\n", 0, fence.start()) + 1
            yield Example(f"{page.name}:{line}", fence[1], fence[2], _read_output(text[fence.end() :]))


def _read_output(rest):
    if field := _OUTPUT_FIELD.match(rest):
        return f'{{"{field[1]}": {field[2]}}}'
    return block[1] if (block := _OUTPUT.match(rest)) else None


def read_prose(page):
    return _FENCE.sub("", page.read_text())


def run_python(code):
    """What the code printed, and the names that it left."""
    printed = io.StringIO()
    names = {"print": functools.partial(print, file=printed)}
    exec(code, names)
    return printed.getvalue(), names
