"""Splits a chat answer into content and tool calls, whose arguments are JSON in every dialect."""

import uuid
from collections.abc import Iterable

from stopline.deployments.messages import Calls, ToolCallDelta
from stopline.deployments.messages.dialect import Envelope
from stopline.deployments.model.dialect.reading.envelope import EnvelopeReader, ValueScanner
from stopline.deployments.model.dialect.reading.pairs import read_pairs
from stopline.deployments.model.dialect.reading.patterns import SyntaxPatterns, compile_syntax
from stopline.deployments.model.dialect.reading.stream import Match, Reading, Stream, any_of

# An opening that has matched, and whether it leaves no doubt that a call is meant.
_Opened = tuple[SyntaxPatterns, Match, bool]


class CallParser:
    """Holds back only what may still become a call, and gives it up as content when it cannot."""

    def __init__(self, calls: Calls, tenant: str = "") -> None:
        self.num_complete_calls = 0
        self.in_call = False  # a call has been announced, and the text so far ends within its arguments
        self._settings = calls
        self._syntaxes = [compile_syntax(each, tuple(calls.types), tenant) for each in calls.syntaxes]
        self._stream = Stream()
        self._num_calls = 0
        self._content: list[str] = []
        self._calls: list[tuple[int, str | None, list[str]]] = []  # index, name if new, and arguments
        self._reading = self._read()

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._stream.extend(text)
        next(self._reading, None)
        content, calls = "".join(self._content), self._calls.copy()
        self._content.clear()
        self._calls.clear()
        return content, [
            ToolCallDelta(index, "".join(parts), name and f"call_{uuid.uuid4().hex[:24]}", name)
            for index, name, parts in calls
            if self._settings.is_parallel or index == 0
        ]

    def finish(self) -> tuple[str, list[ToolCallDelta]]:
        self._stream.is_closed = True
        return self.feed("")

    def _read(self) -> Reading[None]:
        stream = self._stream
        first_characters = any_of("".join(each.first_characters for each in self._syntaxes))
        opened = yield from self._open(at_start=True)
        while True:
            while opened:
                is_call = yield from self._read_call(*opened)
                opened = (yield from self._close(opened[0], opened[2])) if is_call else None
            if not (yield from stream.copy_until(first_characters, self._content.append)):
                return
            opened = yield from self._open(at_start=False)
            tags = (tag for each in self._syntaxes for tag in each.silent_tags)
            if not opened and not (yield from self._match_any(tags)):
                stream.copy(1, self._content.append)

    def _open(self, at_start: bool) -> Reading[_Opened | None]:
        for syntax in self._syntaxes:
            if found := (yield from self._match_any(syntax.openings)):
                return syntax, found, not syntax.silent_tags
            if at_start and (found := (yield from self._match_any(syntax.bare_openings))):
                return syntax, found, False
        return None

    def _close(self, syntax: SyntaxPatterns, is_certain: bool) -> Reading[_Opened | None]:
        """Skips what follows a call, up to the next call or to content."""
        stream = self._stream
        # Models mix them.
        closings = [closing for each in (syntax, *self._syntaxes) for closing in each.closings]
        while (yield from stream.has_more()):
            if syntax.next_call:
                if found := (yield from stream.match(syntax.next_call)):
                    return syntax, found, is_certain
                stream.drop_if_cut(syntax.next_call)
            if opened := (yield from self._open(at_start=True)):
                return opened
            for closing in closings:
                if (yield from stream.match(closing)):
                    break
                stream.drop_if_cut(closing)
            else:
                break
        return None

    def _match_any(self, patterns: Iterable[Match]) -> Reading[Match | None]:
        for pattern in patterns:
            if found := (yield from self._stream.match(pattern)):
                return found
        return None

    def _read_call(self, patterns: SyntaxPatterns, opening: Match, is_certain: bool) -> Reading[bool]:
        """False if it was no call after all."""
        syntax = patterns.syntax
        if syntax.envelope:
            text = opening[0]
            for tag in patterns.silent_tags:
                text = tag.sub("", text)
            is_call = yield from self._read_envelope(syntax.envelope, text, is_certain)
        else:
            is_call = True
            self._announce(opening["name"])
            if syntax.pairs and patterns.pairs:
                types = self._settings.types.get(opening["name"], {})
                is_whole = yield from read_pairs(self._stream, syntax.pairs, patterns.pairs, types, self._add)
                if not is_whole:
                    yield from self._read_rest(patterns)
            else:
                is_whole = yield from self._read_object()
            if is_whole:
                self._complete()
        if (yield from self._stream.has_more()):  # a malformed call: the model has gone on
            self.in_call = False
        return is_call

    def _read_rest(self, patterns: SyntaxPatterns) -> Reading[None]:
        """What is left of arguments that are malformed or cut short belongs to them, not to the content."""
        stream = self._stream
        while (yield from stream.has_more()) and not (yield from stream.match(patterns.before_end)):
            stream.copy(1, self._add)

    def _read_object(self) -> Reading[bool]:
        stream, value = self._stream, ValueScanner("{")
        stream.copy(1, self._add)
        while not value.is_done and (yield from stream.has_more()):
            end = stream.position
            while end < len(stream.text) and not value.is_done and value.feed(stream.text[end]):
                end += 1
            stream.copy(end - stream.position, self._add)
            if end < len(stream.text):
                break
        return value.is_done

    def _read_envelope(self, envelope: Envelope, opening: str, is_certain: bool) -> Reading[bool]:
        stream, held = self._stream, [opening]
        reader = EnvelopeReader(envelope, None if is_certain else self._settings.types)
        while not reader.is_closed and (yield from stream.has_more()):
            was_call, was_complete = reader.is_call, reader.is_complete
            end = stream.position
            while end < len(stream.text) and not reader.is_closed and reader.feed(stream.text[end]):
                end += 1
            stream.copy(end - stream.position, held.append)
            if reader.is_call:
                if not was_call:
                    self._announce(str(reader.name))
                self._add(reader.take_arguments())
            if reader.is_complete and not was_complete:
                self._complete()
            if end < len(stream.text):
                break
        if not reader.is_call:
            self._content += held
        return reader.is_call

    def _announce(self, name: str) -> None:
        self._calls.append((self._num_calls, name, []))
        self._num_calls += 1
        self.in_call = True

    def _add(self, arguments: str) -> None:
        if arguments:
            if not self._calls:
                self._calls.append((self._num_calls - 1, None, []))
            self._calls[-1][2].append(arguments)

    def _complete(self) -> None:
        self.num_complete_calls += 1
        self.in_call = False
