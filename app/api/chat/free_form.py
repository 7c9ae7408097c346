"""The text of a free-form tool's call, which the model writes as the one argument of a function."""

import json
import re

KEY = "input"

_HEAD = f'{{"{KEY}":"'
_MAX_HEAD_CHARS = 256
_SPACED_HEAD = re.compile(rf'\s*\{{\s*"{KEY}"\s*:\s*"')
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_BEGUN = r"\\(?:u[0-9a-fA-F]{0,3})?"
_MARK = re.compile(
    rf"(?P<unfinished>(?:{_HIGH}(?:{_BEGUN})?|{_BEGUN})\Z)"
    rf'|(?P<escape>{_HIGH}{_LOW}|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{{4}}|\\["\\/bfnrt])'
    r'|(?P<end>")'
)


class TextArgument:
    """Feed it the JSON, however split. Arguments of another shape pass unchanged, for the tool to refuse."""

    def __init__(self) -> None:
        self._held = ""
        self._state = "head"

    def feed(self, json_text: str) -> str:
        text, self._held = self._held + json_text, ""
        if self._state == "head":
            if head := _SPACED_HEAD.match(text, 0, _MAX_HEAD_CHARS):
                self._state, text = "string", text[head.end() :]
            elif len(text) < _MAX_HEAD_CHARS and _HEAD.startswith("".join(text.split())):
                self._held = text
            else:
                self._state = "raw"
        if self._state == "string":
            return self._decode(text)
        return text if self._state == "raw" else ""

    def _decode(self, text: str) -> str:
        """A backslash that begins no escape stands for itself."""
        parts, position = [], 0
        for mark in _MARK.finditer(text):
            parts.append(text[position : mark.start()])
            position = mark.end()
            if mark["escape"]:
                parts.append(json.loads(f'"{mark[0]}"'))
            elif mark["unfinished"]:
                self._held = mark[0]
            else:
                self._state = "done"
                return "".join(parts)
        return "".join(parts) + text[position:]
