"""A batch file's lines in the order in which to run them, in memory that does not grow with the file."""

import codecs
import os
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import IO

from stopline.app.batch.lines import Fault, Line, parse_line

_PAGE_LINES, _PAGE_BYTES = 64, 2**20
_OTHER_FORMATS = {
    codecs.BOM_UTF16_LE: "is in UTF-16; save it as UTF-8",
    codecs.BOM_UTF16_BE: "is in UTF-16; save it as UTF-8",
    b"\x1f\x8b": "is compressed with gzip; unpack it",
    b"PK\x03\x04": "is a zip archive or a spreadsheet, not JSON Lines",
    b"PAR1": "is Parquet, not JSON Lines",
}
_SCHEMA = """
CREATE TABLE lines (
    ordinal INTEGER PRIMARY KEY, number, digest, start, length, sort_key, custom_id UNIQUE, code, message,
    is_done DEFAULT 0
)
"""


class BatchFileError(Exception):
    """The file as a whole cannot be run. The message goes on from "the file"."""


class LineIndex:
    """Reads the file once, and keeps where its lines are in a scratch database. Every method blocks.

    SQLite unlinks that database at once, so no kill leaves it behind.
    """

    def __init__(self, file: IO[bytes], endpoints: Collection[str], max_line_bytes: int) -> None:
        self.num_lines = self.num_faulty = 0
        self.model: str | None = None  # of the first line that names one
        self._file = file
        self._endpoints = endpoints
        self._max_line_bytes = max_line_bytes
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute(_SCHEMA)
        self._pending: sqlite3.Cursor | None = None
        self._lock = threading.Lock()  # a thread goes on after the task that awaits it is cancelled

    def scan(self, max_lines: int | None = None) -> None:
        """Raises `BatchFileError`."""
        self._file.flush()
        head = os.pread(self._file.fileno(), 4, 0)
        if reason := next((why for mark, why in _OTHER_FORMATS.items() if head.startswith(mark)), None):
            raise BatchFileError(reason)
        for number, start, length, text in self._split():
            if self.num_lines == max_lines:
                raise BatchFileError(f"has more than {max_lines} requests; split it")
            with self._lock:
                self._add(self._parse(text, number), start, length)
        if not self.num_lines:
            raise BatchFileError("has no requests")

    def faults(self, limit: int) -> list[tuple[int, Fault]]:
        """The first ones, with their lines' numbers."""
        query = "SELECT number, code, message FROM lines WHERE code IS NOT NULL ORDER BY ordinal LIMIT ?"
        with self._lock:
            return [(number, Fault(*fault)) for number, *fault in self._database.execute(query, [limit])]

    def find(self, custom_id: str) -> tuple[int, int, str] | None:
        """The ordinal, number and digest of the line that has this id."""
        query = "SELECT ordinal, number, digest FROM lines WHERE custom_id = ?"
        with self._lock:
            found: tuple[int, int, str] | None = self._database.execute(query, [custom_id]).fetchone()
        return found

    def skip(self, ordinals: Iterable[int]) -> int:
        """Leaves these lines out of `take`, which starts over. Returns how many were not left out before."""
        query = "UPDATE lines SET is_done = 1 WHERE ordinal = ? AND NOT is_done"
        with self._lock:
            self._pending = None
            return self._database.executemany(query, ([each] for each in ordinals)).rowcount

    def take(self) -> list[Line]:
        """The next few, or none at the end. Faulty lines come first. Raises `BatchFileError`."""
        query = """SELECT start, length, ordinal, number, digest, custom_id, code, message
            FROM lines WHERE NOT is_done ORDER BY sort_key, ordinal"""
        lines, num_bytes = [], 0
        with self._lock:
            self._pending = self._pending or self._database.execute(query)
            for start, length, ordinal, number, digest, custom_id, code, message in self._pending:
                line = Line(ordinal, number, digest, custom_id)
                lines.append(
                    line._replace(fault=Fault(code, message)) if code else self._reread(line, start, length)
                )
                if (num_bytes := num_bytes + length) >= _PAGE_BYTES or len(lines) == _PAGE_LINES:
                    break
        return lines

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _split(self) -> Iterator[tuple[int, int, int, bytes | None]]:
        """Each line's number, start, length and text. That is None if it is too long."""
        file, limit = self._file, self._max_line_bytes
        number = start = file.seek(0)
        while data := file.readline(limit + 1):
            number, length = number + 1, len(data)
            if length > limit:
                while data and not data.endswith(b"\n"):
                    length += len(data := file.readline(_PAGE_BYTES))
                yield number, start, length, None
            elif text := _trim(data):
                yield number, start, length, text
            start += length

    def _parse(self, text: bytes | None, number: int) -> Line:
        if text is not None:
            return parse_line(text, self.num_lines, number, self._endpoints)
        message = f"it is longer than the limit of {self._max_line_bytes} bytes (max_body_size)"
        return Line(self.num_lines, number, f"{number:024x}", fault=Fault("line_too_long", message))

    def _add(self, line: Line, start: int, length: int) -> None:
        query = "SELECT number FROM lines WHERE custom_id = ?"
        if first := self._database.execute(query, [line.custom_id]).fetchone():
            # Its result carries no id, so that each id has exactly one.
            message = f"custom_id {line.custom_id!r} is already that of line {first[0]}"
            line = line._replace(custom_id=None, fault=Fault("duplicate_custom_id", message))
        sort_key, fault = (b"", line.fault) if line.fault else (line.sort_key, (None, None))
        row = line.ordinal, line.number, line.digest, start, length, sort_key, line.custom_id, *fault
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0)", row)
        self.model = self.model or line.model
        self.num_lines += 1
        self.num_faulty += line.fault is not None

    def _reread(self, known: Line, start: int, length: int) -> Line:
        text = _trim(os.pread(self._file.fileno(), length, start))
        line = parse_line(text, known.ordinal, known.number, self._endpoints)
        if line.digest != known.digest:
            raise BatchFileError(f"changed at line {known.number} while it was being run")
        return line


def _trim(data: bytes) -> bytes:
    """Any line may begin with a byte-order mark, where files were joined."""
    return data.removeprefix(codecs.BOM_UTF8).strip()
