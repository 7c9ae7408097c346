"""The grammar of a turn with calls."""

from collections.abc import Iterable, Mapping

from stopline.deployments.messages.dialect import MARKER, SLOT, CallSyntax, Dialect, Pairs, split_units
from stopline.deployments.preprocess.calls.lark import (
    ANY_TEXT,
    Lark,
    Part,
    Terminal,
    fill,
    json_rule,
    literal,
    without,
)
from stopline.deployments.preprocess.calls.pairs import PairRules
from stopline.deployments.preprocess.calls.schema import Schema, ToolSchema

_NEWLINE = Terminal(r'"\n"?')
_SPACE = Terminal(r"/[ \n]{0,8}/")


class CallRules:
    """Its methods add rules to `lark`, and return what to put in a rule of one's own."""

    def __init__(self, lark: Lark, dialect: Dialect, schemas: Mapping[str, Schema], may_repeat: bool) -> None:
        self._lark = lark
        self._dialect = dialect
        self._schemas = schemas
        self._may_repeat = may_repeat
        self._arguments: dict[tuple[str, Pairs | None], str] = {}
        self._asked = [each for each in dialect.syntaxes if not each.is_tolerated]

    def calls(self, needs_marker: bool = False) -> str:
        """Calls and nothing else. Empty if the dialect has no way to write them."""
        rules = [
            self._calls(syntax, opening)
            for syntax in self._asked
            for opening in syntax.openings + (() if needs_marker else syntax.bare_openings)
        ]
        return self._lark.rule(rules) if rules else ""

    def content_or_calls(self) -> str:
        """Free text, until it begins a call."""
        lark, closers = self._lark, self._dialect.markers.answer_closes
        marked = [(syntax, each) for syntax in self._asked for each in syntax.openings]
        bare = [(syntax, each) for syntax in self._dialect.syntaxes for each in syntax.bare_openings]
        bare += [(syntax, each) for syntax, each in marked if not _trigger(each)]
        marked = [(syntax, each) for syntax, each in marked if _trigger(each)]

        triggers = dict.fromkeys(map(_trigger, [*closers, *(each for _, each in marked)]))
        beginnings = [self._beginning(*each) for each in bare if not lark.has_token(each[1])]
        sources = [ANY_TEXT, *map(without, triggers), *(f"~({each} {ANY_TEXT})" for each in beginnings)]
        text = lark.terminal(" & ".join(sources))

        rules = [text.source] + [self._calls(syntax, each, is_loose=True) for syntax, each in bare]
        rules += [lark.spell(text, _trigger(each)) for each in closers]
        for syntax, opening in marked:
            rest = opening.removeprefix(trigger := _trigger(opening))
            rules.append(f"{lark.spell(text, trigger)} {self._calls(syntax, rest)}")
        messages = [
            f"{lark.spell(text, _trigger(each))} {lark.spell(each.removeprefix(_trigger(each)))}"
            for each in closers
        ]
        return (f"{lark.rule(messages)}* " if messages else "") + lark.rule(rules)

    def _calls(self, syntax: CallSyntax, opening: str, is_loose: bool = False) -> str:
        lark = self._lark
        row = [lark.rule(self._call(syntax, opening, name, is_loose) for name in self._schemas)]
        if self._may_repeat and syntax.separator is not None:
            row.append(lark.rule(self._call(syntax, syntax.separator, name) for name in self._schemas) + "*")
        closing = fill(syntax.closing.rstrip(), "")
        trailing = [_NEWLINE] * (syntax.closing != syntax.closing.rstrip())
        return " ".join([*row, lark.spell(*_gap(syntax, syntax.closing[:1]), *closing, *trailing)])

    def _call(self, syntax: CallSyntax, lead: str, name: str, is_loose: bool = False) -> str:
        """From the opening or the separator that is `lead`, to the end of the body."""
        lark, envelope = self._lark, syntax.envelope
        head = envelope.head if envelope else ""
        if is_loose:
            parts = _loosely(split_units(lead + head), name)
        else:
            before = _gap(syntax, lead[:1]) if lead == syntax.separator else []
            parts = [*before, *fill(lead, name), *_gap(syntax, lead[-1:]), *fill(head, name)]
        row = [lark.spell(*parts), self._arguments_rule(name, syntax.pairs)]
        if envelope:  # models leave out an id that comes last
            tails = [envelope.tail] + ["}"] * ("{name}" not in envelope.tail)
            row.append(lark.rule(lark.spell(*fill(each, name)) for each in tails))
        return " ".join(row)

    def _arguments_rule(self, name: str, pairs: Pairs | None) -> str:
        if (name, pairs) not in self._arguments:
            schema = self._schemas[name]
            self._arguments[name, pairs] = (
                PairRules(self._lark, pairs, ToolSchema(schema)).arguments()
                if pairs
                else self._lark.rule([json_rule(schema)])
            )
        return self._arguments[name, pairs]

    def _beginning(self, syntax: CallSyntax, opening: str) -> str:
        """As much of a call without a marker as tells it from content: up to the end of its name."""
        units = split_units(opening + (syntax.envelope.head if syntax.envelope else ""))
        names = Terminal(f"({' | '.join(map(literal, self._schemas))})")
        parts = _loosely(units[: units.index("{name}") + 2] if "{name}" in units else units, names)
        return " ".join(literal(each) if isinstance(each, str) else each.source for each in parts if each)


def _trigger(opening: str) -> str:
    """The start of an opening, after which the rest of it must follow."""
    marker = MARKER.match(opening)
    return marker[0] if marker else SLOT.split(opening)[0]


def _gap(syntax: CallSyntax, neighbour: str) -> list[Part]:
    """Templates differ on a line break between a marker and a JSON object, so models do."""
    return [_NEWLINE] if syntax.envelope and neighbour in ("<", ">") else []


def _loosely(units: Iterable[str], name: Part) -> list[Part]:
    parts: list[Part] = [_SPACE]
    for unit in units:
        if (unit.isspace() or unit == "{") and parts[-1] != _SPACE:
            parts.append(_SPACE)
        if not unit.isspace():
            parts += [name] if unit == "{name}" else [*fill(unit, ""), *[_SPACE] * (unit == "{")]
    return parts
