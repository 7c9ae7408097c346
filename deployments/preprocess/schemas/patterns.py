"""A schema's pattern, which may be JavaScript's or Python's, in the syntax that llguidance takes."""

import re

_TOKEN = re.compile(
    r"\[\^?(?:\\.|[^\\\]])*\]|\\[pPux]\{[^}]*\}|\\k<\w+>|\(\?P=\w+\)|\\.|\(\?<?[=!]|\{\d+(?:,\d*)?\}|.",
    re.DOTALL,
)
_SPELLINGS = {"[^]": r"[\s\S]", r"\0": r"\x00", r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "}": r"\}"}
_IN_CLASS = re.compile(r"(?<=\\[dDsSwW])-|-(?=\\[dDsSwW])|\\.|[\[&~]", re.DOTALL)
_CLASS_SPELLINGS = {**{mark: f"\\{mark}" for mark in "[&~-"}, r"\0": r"\x00", r"\b": r"\x08"}
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<.*|\(\?P=.*")
_ONE_CHARACTER = re.compile(r"\[[^^].*\]|\\[^A-Za-z1-9]|\\[dDwWsSnrt]|[\w /:@#_-]", re.DOTALL)


def respell(pattern: str) -> str:
    """The same pattern, in spellings on which the dialects agree."""
    return "".join(_tokens(pattern))


def without_look_around(pattern: str) -> tuple[list[str], bool]:
    """Patterns that all match whatever this one does, and whether together they match nothing else."""
    kept: list[str] = []
    tokens, extra, is_exact = _tokens(pattern), [], True
    is_one_branch = "|" not in _outermost(tokens)
    position = 0
    while position < len(tokens):
        token = tokens[position]
        position += 1
        if token in _LOOK_AROUND:
            end = _find_close(tokens, position)
            condition = _as_condition(token, tokens[position:end]) if kept == ["^"] else None
            if condition and is_one_branch:
                extra.append(condition)
            else:
                is_exact = False
            position = end + 1
        elif _BACK_REFERENCE.fullmatch(token):
            kept.append(r"(?:[\s\S]*)")
            is_exact = False
        elif token in (r"\b", r"\B"):
            is_exact = False
        else:
            kept.append(token)
    return ["".join(kept), *extra], is_exact


def _as_condition(opening: str, inner: list[str]) -> str | None:
    """A look-ahead at the text's start, as a pattern of its own."""
    if opening == "(?=":
        return f"^(?:{''.join(inner)})"
    if opening == "(?!" and len(inner) == 1 and _ONE_CHARACTER.fullmatch(inner[0]):
        members = inner[0][1:-1] if inner[0].startswith("[") else inner[0]
        return rf"^(?:[^{members}][\s\S]*)?$"
    return None


def _tokens(pattern: str) -> list[str]:
    def spell(token: str) -> str:
        if token.startswith("[") and token not in ("[", "[^]"):
            return "[" + _IN_CLASS.sub(lambda mark: _CLASS_SPELLINGS.get(mark[0], mark[0]), token[1:])
        return _SPELLINGS.get(token, token)

    return [spell(token) for token in _TOKEN.findall(pattern)]


def _opens(token: str) -> bool:
    return token == "(" or token in _LOOK_AROUND


def _find_close(tokens: list[str], start: int) -> int:
    depth = 1
    for position in range(start, len(tokens)):
        depth += _opens(tokens[position]) - (tokens[position] == ")")
        if not depth:
            return position
    return len(tokens)


def _outermost(tokens: list[str]) -> list[str]:
    depth, found = 0, []
    for token in tokens:
        depth += _opens(token) - (token == ")")
        if not depth:
            found.append(token)
    return found
