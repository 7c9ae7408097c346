"""Reads Mooncake's JSON lines, Azure's CSV and our own JSON lines. Each may be in gzip."""

import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path

import msgspec
from pydantic import BaseModel, Field, ValidationError

from stopline.deployments.fleet.traces.trace import MAX_TOKENS, VERSION, Trace, TracedRequest, TraceLine
from stopline.deployments.messages.errors import StartupError

MAX_LINE_CHARACTERS = 2**23
MAX_DURATION_S = 366 * 86_400

_EXAMPLE_TIME = "2023-11-16 18:17:03.98"
_MAX_TITLE_LINES = 10  # above a table's header, as spreadsheets have them
_GZIP_MAGIC = b"\x1f\x8b"
# Mooncake's own comes first. Other tools write its format with their engines' sizes, and do not say which.
_BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024)

_Numbered = Iterable[tuple[int, str]]
_Parsed = dict[int, TraceLine]  # by line number


class _LineError(Exception):
    def __init__(self, number: int, reason: object) -> None:
        super().__init__(f"line {number}: {reason}")


class _AzureRow(BaseModel):
    at: datetime = Field(alias="TIMESTAMP")
    prompt_tokens: int = Field(alias="ContextTokens", ge=0, le=MAX_TOKENS)
    output_tokens: int = Field(alias="GeneratedTokens", ge=0, le=MAX_TOKENS)


_AZURE_COLUMNS = [str(field.alias) for field in _AzureRow.model_fields.values()]


def read_trace(path: str | Path, limit: int | None = None, model: str | None = None) -> Trace:
    """The file's first `limit` requests. If it names models, those for `model`. Raises `StartupError`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            lines = _number_lines(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file)
            if (first := next(lines, None)) is None:
                raise StartupError(f"{path} holds no requests")
            parse = _parse_json if first[1].startswith("{") else _parse_csv
            wanted = (
                (number, line)
                for number, line in parse(itertools.chain([first], lines))
                if not (model and line.model) or line.model == model
            )
            parsed = dict(itertools.islice(wanted, limit))
        if not parsed:
            raise StartupError(f"{path} holds no requests" + (f" for the model {model!r}" if model else ""))
        if len(names := sorted({line.model for line in parsed.values()})) > 1:
            raise StartupError(f"{path} holds requests for {names}: choose one with --model")
        return _assemble(parsed)
    except _LineError as error:
        raise StartupError(f"{path}, {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _number_lines(file: io.BufferedIOBase) -> Iterator[tuple[int, str]]:
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace") as text:  # type: ignore[type-var]
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise _LineError(number, f"it has over {MAX_LINE_CHARACTERS} characters")
            if "\0" in line:
                raise _LineError(number, "it is not text in UTF-8")
            if line.strip(" \t\n,;"):
                yield number, line.strip()


def _parse_json(lines: _Numbered) -> Iterator[tuple[int, TraceLine]]:
    decoder = msgspec.json.Decoder(TraceLine, strict=False)
    for number, text in lines:
        try:
            line = decoder.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _LineError(number, error) from None
        if line.stopline_trace not in (None, VERSION):
            raise _LineError(number, f"its format is version {line.stopline_trace}, and we read {VERSION}")
        yield number, line


def _split(number: int, text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter))]
    except csv.Error as error:
        raise _LineError(number, error) from None


def _read_header(lines: Iterator[tuple[int, str]]) -> tuple[list[str], str]:
    """The columns and their delimiter."""
    spellings, first = {column.lower(): column for column in _AZURE_COLUMNS}, next(lines)
    for number, text in itertools.chain([first], itertools.islice(lines, _MAX_TITLE_LINES)):
        delimiter = max(",;\t", key=text.count)
        columns = [spellings.get(cell.lower(), cell) for cell in _split(number, text, delimiter)]
        if set(_AZURE_COLUMNS) <= set(columns):
            return columns, delimiter
    raise _LineError(first[0], f"it is neither a JSON object nor the header {','.join(_AZURE_COLUMNS)}")


def _parse_csv(lines: _Numbered) -> Iterator[tuple[int, TraceLine]]:
    columns, delimiter = _read_header(lines := iter(lines))
    for number, text in lines:
        if any((cells := _split(number, text, delimiter))[len(columns) :]):
            raise _LineError(number, f"it has {len(cells)} cells, and the header {len(columns)}")
        try:
            row = _AzureRow.model_validate(named := dict(zip(columns, cells, strict=False)))
        except ValidationError as error:
            column = str(error.errors()[0]["loc"][0])
            wanted = _EXAMPLE_TIME if column == "TIMESTAMP" else f"plain digits, up to {MAX_TOKENS}"
            cell = named.get(column, "")[:40]
            raise _LineError(number, f"{column} is {cell!r}: write it as {wanted}") from None
        at_ms = row.at.replace(tzinfo=row.at.tzinfo or timezone.utc).timestamp() * 1000
        yield (
            number,
            TraceLine(timestamp=at_ms, input_length=row.prompt_tokens, output_length=row.output_tokens),
        )


def _assemble(parsed: _Parsed) -> Trace:
    block_size = _find_block_size(parsed)
    start_ms = min(line.timestamp for line in parsed.values())
    prefixes: dict[tuple[int, int], int] = {}  # not every writer's ids take in the blocks before them
    arrivals = []
    for number, line in parsed.items():
        if not 0 <= (at_s := (line.timestamp - start_ms) / 1000) <= MAX_DURATION_S:
            raise _LineError(number, "its time is not within a year of the earliest, if in milliseconds")
        prefix_ids, parent = [], -1
        for block in line.hash_ids[: line.input_length // (block_size or 1)]:
            prefix_ids.append(parent := prefixes.setdefault((parent, block), len(prefixes)))
        # Even an empty prompt or answer takes an engine a step.
        arrivals.append(
            TracedRequest(at_s, max(line.input_length, 1), max(line.output_length, 1), (*prefix_ids,))
        )
    return Trace(sorted(arrivals, key=lambda each: each.at_s), block_size)


def _find_block_size(parsed: _Parsed) -> int | None:
    hashed = {number: line for number, line in parsed.items() if line.hash_ids}
    if not hashed:
        return None

    def fits(size: int) -> bool:
        return all(abs(len(line.hash_ids) * size - line.input_length) < size for line in hashed.values())

    size = next(iter(hashed.values())).block_size or next(filter(fits, _BLOCK_SIZES), _BLOCK_SIZES[0])
    for number, line in hashed.items():
        if line.block_size not in (None, size):
            raise _LineError(number, f"its block_size is {line.block_size}, and earlier lines' {size}")
        if (len(line.hash_ids) - 1) * size > line.input_length:
            raise _LineError(number, f"{line.input_length} tokens cannot fill {len(line.hash_ids)} hash_ids")
    return size
