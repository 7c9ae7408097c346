"""The command's two files. The output file is also all that a later run needs to go on."""

import fcntl
import os
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec

from stopline.app.batch.index import LineIndex
from stopline.app.batch.results import ID_PREFIX, LineResult
from stopline.deployments.messages.errors import StartupError

_OPENING = b'{"id":"%b' % ID_PREFIX.encode()
_SYNC_EVERY_S = 5.0


class _Written(msgspec.Struct):
    id: str
    custom_id: str | None


_decode = msgspec.json.Decoder(_Written).decode


class ResultFiles(ExitStack):
    """Answers are kept from run to run. Errors are not: each run tries the lines that failed again."""

    def __init__(self, output: Path, errors: Path) -> None:
        super().__init__()
        self.errors_path = errors
        self.num_answered = self.num_failed = 0
        self._path = output
        self._synced_at = time.monotonic()

    def resume(self, index: LineIndex) -> None:
        """Has `index` skip the lines that have an answer. Raises `StartupError`, and then changes nothing."""
        self._output = output = self.enter_context(self._path.open("a+b"))
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another `stopline batch` is writing {self._path}") from None
        end = output.seek(0)
        for number, text in enumerate(output, 1):
            if not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                break  # a kill tore it
            if text.strip():
                self._skip(index, text, number)
            end += len(text)
        self._check_errors()
        output.truncate(end)
        self.errors_path.unlink(missing_ok=True)

    def write(self, result: LineResult) -> None:
        if result.is_error and not self.num_failed:
            self._errors = self.enter_context(self.errors_path.open("wb"))
        file = self._errors if result.is_error else self._output
        file.write(result.text)
        file.flush()
        self.num_failed += result.is_error
        self.num_answered += not result.is_error
        if time.monotonic() > self._synced_at + _SYNC_EVERY_S:
            os.fsync(self._output)
            self._synced_at = time.monotonic()

    def _skip(self, index: LineIndex, text: bytes, number: int) -> None:
        written = _read(text)
        if written is None:
            raise StartupError(f"line {number} of {self._path} is no result of ours; name another file")
        if (found := index.find(written.custom_id or "")) is None:
            return
        ordinal, input_number, digest = found
        if written.id != ID_PREFIX + digest:
            raise StartupError(
                f"line {input_number} has changed since line {number} of {self._path} answered its custom_id "
                f"{written.custom_id!r}; remove that answer, or name another file"
            )
        self.num_answered += index.skip([ordinal])

    def _check_errors(self) -> None:
        if self.errors_path.exists():
            with self.errors_path.open("rb") as file:
                if not _OPENING.startswith(file.read(len(_OPENING))):
                    raise StartupError(f"{self.errors_path} is no error file of ours; set --errors")


def _read(text: bytes) -> _Written | None:
    try:
        written = _decode(text)
    except (ValueError, RecursionError):
        return None
    return written if written.id.startswith(ID_PREFIX) and text.endswith(b"\n") else None
