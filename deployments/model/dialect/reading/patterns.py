"""A call syntax as regular expressions. White space beside a marker does not matter."""

import functools

from regex import escape

from stopline.deployments.messages.dialect import JSON_TYPES, MARKER, SLOT, CallSyntax, Pairs, split_units
from stopline.deployments.model.dialect.reading.stream import SPACE, Pattern, any_of, compile_pattern


class PairPatterns:
    def __init__(self, pairs: Pairs, closing: str) -> None:
        """`closing` is what follows a call's last pair."""
        end = split_units(closing.strip())[0]
        types: dict[str, list[str]] = {}
        for json_type, after_key in zip(JSON_TYPES, pairs.after_keys, strict=True):
            types.setdefault(after_key, []).append(json_type)
        self.types = list(types.values())  # what group `type{i}` says of the value
        stops = "".join(each.strip()[:1] for each in types) + ("" if pairs.before_key.strip() else end[0])
        key = rf"{SPACE}{_source(pairs.before_key)}{SPACE}(?P<key>[^\n{escape(stops)}]{{1,256}}+){SPACE}"
        key += "(?:" + "|".join(f"(?P<type{i}>{_with_space(each)})" for i, each in enumerate(types)) + ")"
        if separator := _source(pairs.separator):
            separator = f"(?:{SPACE}{separator})?+"

        self.ahead = f"(?={separator}(?:{key}|{SPACE}{escape(end)}))"
        self.key = compile_pattern(separator + key)
        self.end = compile_pattern(f"{separator}(?={SPACE}{escape(end)})")
        # A value may hold its own closing marker, as long as neither a key nor the end follows that.
        marker = pairs.after_value.lstrip()
        space = pairs.after_value.removesuffix(marker)
        optional_space = "".join(f"{escape(char)}?" for char in space)
        self.after_value = compile_pattern(optional_space + _source(marker) + self.ahead)
        self.after_value_start = any_of(space + marker[:1])


class SyntaxPatterns:
    def __init__(self, syntax: CallSyntax, names: tuple[str, ...]) -> None:
        """Where nothing else shows that a call has begun, its name must be one of `names`."""
        self.syntax = syntax
        self.pairs = PairPatterns(syntax.pairs, syntax.closing) if syntax.pairs else None
        body = self.pairs.ahead if self.pairs else SPACE + r"(?=\{)"
        if syntax.envelope:
            body = rf"{SPACE}\[?+{body}"  # models put calls in a list, whatever their template does
        offered = "(?P<name>" + "|".join(map(escape, sorted(names, key=len, reverse=True))) + ")"

        def opening(pattern: str, lead: str, is_bare: bool) -> Pattern:
            needs_offer = is_bare or pattern.lstrip().startswith("{name}")
            return compile_pattern(lead + _source(pattern, offered if needs_offer else None) + body)

        newlines = rf"\n{{0,{syntax.num_newlines}}}"
        self.openings = [opening(each, newlines, is_bare=False) for each in syntax.openings]
        self.bare_openings = [opening(each, SPACE, is_bare=True) for each in syntax.bare_openings]
        self.first_characters = "\n" * bool(syntax.num_newlines) + "".join(
            "".join(name[:1] for name in names) if each.startswith("{name}") else each[:1]
            for each in map(str.lstrip, syntax.openings)
        )
        self.next_call = None
        if syntax.envelope:
            self.next_call = compile_pattern(r"(?=\{)")
        elif syntax.separator is not None:
            self.next_call = compile_pattern(_source(syntax.separator) + body)
        # Models leave out part of a closing, or add a brace to it.
        markers = map(escape, dict.fromkeys(MARKER.findall(syntax.closing)))
        self.closings = [compile_pattern(each) for each in (_source(syntax.closing), *markers) if each]
        ends = [*self.closings, *filter(None, [self.next_call])]
        self.before_end = compile_pattern("(?=" + "|".join(each.pattern for each in ends) + ")")
        self.closings.append(compile_pattern(r"[\s,;)\]}]"))
        # Where a call needs no opening, the one that it may have is never content.
        tags = [each for each in syntax.openings if syntax.bare_openings == ("",) and MARKER.fullmatch(each)]
        self.silent_tags = [compile_pattern(escape(each)) for each in tags]


@functools.lru_cache(maxsize=64)
def compile_syntax(syntax: CallSyntax, names: tuple[str, ...], tenant: str) -> SyntaxPatterns:
    """Tenants share no entry, since a hit shows in the time taken."""
    return SyntaxPatterns(syntax, names)


def _source(pattern: str, name: str | None = None) -> str:
    units, parts = split_units(pattern.strip()), []
    for before, unit, after in zip(["", *units], units, [*units[1:], ""], strict=False):
        if unit.isspace():
            parts += [] if before.isspace() else [SPACE]
            continue
        if before.strip() and (MARKER.fullmatch(before) or MARKER.fullmatch(unit)):
            parts.append(SPACE)
        if slot := SLOT.fullmatch(unit):
            text = rf'[^\s<"{{{escape(after[:1])}]{{1,128}}+'
            parts.append({"name": name or f"(?P<name>{text})", "id": text, "index": r"\d{1,9}+"}[slot[1]])
        else:
            parts.append(escape(unit))
    return "".join(parts)


def _with_space(text: str) -> str:
    """The white space that ends the text is taken if it is there, and no more: the rest is the value's."""
    space = text.removeprefix(text.rstrip())
    return _source(text) + "".join(f"(?:{escape(char)}|(?=[^{escape(char)}]))" for char in space)
