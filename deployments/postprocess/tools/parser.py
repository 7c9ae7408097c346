"""Finds the tool calls in a stream of text. The result is the same however the text is split."""

import uuid
from dataclasses import dataclass

from stopline.deployments.messages import ToolCallDelta, ToolFormat
from stopline.deployments.model.template import CALL_CLOSE, CALL_OPEN, PYTHON_TAG
from stopline.deployments.postprocess.tools.reader import CallReader


@dataclass(frozen=True)
class _Syntax:
    opener: str
    closer: str
    separators: str  # dropped after a call, like white space; models often add a stray brace
    # A call needs no opener at the answer's start or after another. Its opener is then never content,
    # and it must have arguments to tell it from ordinary JSON.
    allows_bare_calls: bool


_SYNTAXES = {
    "hermes": _Syntax(CALL_OPEN, CALL_CLOSE, "}", allows_bare_calls=False),
    "llama3": _Syntax(PYTHON_TAG, "", "};,", allows_bare_calls=True),
}


class ToolParser:
    """Holds back only what may still become a call, and gives it up as content when it cannot."""

    def __init__(self, syntax: _Syntax, parallel: bool) -> None:
        self.markers = tuple(marker for marker in (syntax.opener, syntax.closer) if marker)
        self.num_complete_calls = 0
        self._syntax = syntax
        self._parallel = parallel
        self._num_calls = 0
        self._unread = ""  # the start of a marker, perhaps
        self._held: list[str] = []  # the text of what may be a call
        self._follows_call = False
        self._reader = CallReader(needs_arguments=True) if syntax.allows_bare_calls else None
        self._content: list[str] = []
        self._calls: list[ToolCallDelta] = []

    @property
    def in_call(self) -> bool:
        """A call has been announced, and its arguments have not ended."""
        return self._reader is not None and self._reader.is_call and not self._reader.is_complete

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        text, self._unread = self._unread + text, ""
        position = 0
        while position < len(text):
            if self._reader is not None:
                position = self._read_call(self._reader, text, position)
            elif self._follows_call:
                position = self._skip_separator(text, position)
            else:
                position = self._read_content(text, position)
        return self._take()

    def finish(self) -> tuple[str, list[ToolCallDelta]]:
        self._content += self._held
        if not (self._follows_call and self._syntax.closer.startswith(self._unread)):
            self._content.append(self._unread)
        self._held, self._unread = [], ""
        return self._take()

    def _take(self) -> tuple[str, list[ToolCallDelta]]:
        result = "".join(self._content), [call for call in self._calls if self._parallel or call.index == 0]
        self._content, self._calls = [], []
        return result

    def _read_content(self, text: str, position: int) -> int:
        opener = self._syntax.opener
        if (found := text.find(opener, position)) >= 0:
            self._content.append(text[position:found])
            self._begin_call("" if self._syntax.allows_bare_calls else opener)
            return found + len(opener)
        # A marker's first character appears in it only once.
        last = text.rfind(opener[0], position)
        end = last if last >= 0 and opener.startswith(text[last:]) else len(text)
        self._content.append(text[position:end])
        self._unread = text[end:]
        return len(text)

    def _skip_separator(self, text: str, position: int) -> int:
        char, closer = text[position], self._syntax.closer
        if char.isspace() or char in self._syntax.separators:
            return position + 1
        if closer and text.startswith(closer, position):
            return position + len(closer)
        if len(text) - position < len(closer) and closer.startswith(text[position:]):
            self._unread = text[position:]
            return len(text)
        self._follows_call = False
        if self._syntax.allows_bare_calls:
            self._begin_call("")
        return position

    def _begin_call(self, opener: str) -> None:
        self._held = [opener]
        self._reader = CallReader(needs_arguments=self._syntax.allows_bare_calls)

    def _read_call(self, reader: CallReader, text: str, start: int) -> int:
        was_call, was_complete = reader.is_call, reader.is_complete
        end = start
        while end < len(text) and not reader.is_closed and reader.feed(text[end]):
            end += 1

        if not reader.is_call:
            self._held.append(text[start:end])
        elif not was_call:
            call_id = f"call_{uuid.uuid4().hex[:24]}"
            self._calls.append(ToolCallDelta(self._num_calls, reader.take_arguments(), call_id, reader.name))
            self._num_calls += 1
            self._held = []
        elif arguments := reader.take_arguments():
            self._calls.append(ToolCallDelta(self._num_calls - 1, arguments))
        self.num_complete_calls += reader.is_complete and not was_complete

        if reader.is_closed or end < len(text):
            self._content += self._held
            self._held, self._reader, self._follows_call = [], None, reader.is_call
        return end


def make_tool_parser(format: ToolFormat, parallel: bool = True) -> ToolParser:
    """Unless `parallel`, calls after the first are dropped."""
    return ToolParser(_SYNTAXES[format], parallel)
