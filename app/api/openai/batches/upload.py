"""Takes a file from a multipart body to the store, a part at a time."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.uploads import Upload
from stopline.app.store.client import Store
from stopline.app.store.sql.files import Parts
from stopline.deployments.messages.errors import RequestError

MAX_FILE_BYTES = 200 * 2**20
PART_BYTES = 4 * 2**20
_MAX_FORM_BYTES = 2**16  # of all that is not the file


class FileForm:
    """Fed a body in any pieces. Its reader takes the file's bytes out of `data` as they gather."""

    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not 0 < len(options.get(b"boundary", b"")) <= 200:
            raise RequestError("send the fields file and purpose as multipart/form-data")
        self.filename: str | None = None
        self.data = bytearray()
        self._fields: dict[str, bytearray] = {}
        self._target = self.data
        self._headers = bytearray()
        self._num_fed = self._file_bytes = 0
        self._is_whole = False
        self._parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": self._add_to_headers,
                "on_header_value": self._add_to_headers,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._begin_field,
                "on_part_data": self._add_to_field,
                "on_end": self._end,
            },
        )

    def feed(self, chunk: bytes) -> None:
        """In slices, since the parser is slow on what is no file, and that is only counted between them."""
        for start in range(0, len(chunk), _MAX_FORM_BYTES):
            try:
                self._parser.write(piece := chunk[start : start + _MAX_FORM_BYTES])
            except FormParserError as error:
                raise RequestError(f"the body is not valid multipart/form-data: {error}") from None
            self._num_fed += len(piece)
            if self._file_bytes > MAX_FILE_BYTES:
                raise too_large()
            if self._num_fed - self._file_bytes > _MAX_FORM_BYTES:
                raise RequestError(f"the form has over {_MAX_FORM_BYTES} bytes beside the field named file")

    def finish(self) -> dict[str, str]:
        """The other fields."""
        if not self._is_whole:
            raise RequestError("the body ends before its last boundary")
        if not self._file_bytes:
            raise RequestError("file is missing" if self.filename is None else "file is empty", "file")
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _begin_field(self) -> None:
        name = b"content-disposition"
        values = (
            each[len(name) :] for each in bytes(self._headers).split(b"\n") if each.lower().startswith(name)
        )
        options = parse_options_header(next(values, b""))[1]
        self._headers.clear()
        if (field := options.get(b"name", b"").decode(errors="replace")) != "file":
            self._target = self._fields[field] = bytearray()
        elif self.filename is None:
            self._target, self.filename = (
                self.data,
                options.get(b"filename", b"upload").decode(errors="replace"),
            )
        else:
            raise RequestError("send one file at a time", "file")

    def _add_to_field(self, data: bytes, start: int, end: int) -> None:
        self._target += data[start:end]
        self._file_bytes += (end - start) * (self._target is self.data)

    def _end(self) -> None:
        self._is_whole = True


async def receive_file(http: Request, form: FileForm, store: Store, tenant: str, blob_id: str) -> Parts:
    """It holds one part of the upload budget, and has `body_timeout_s` for each part."""
    if http.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "a file cannot be sent with a Content-Encoding")
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_FILE_BYTES + _MAX_FORM_BYTES:
        raise too_large()
    upload: Upload = http.state.upload
    parts = Parts()

    async def store_part() -> None:
        nonlocal parts
        data, number = bytes(form.data), len(parts.numbers)
        form.data.clear()
        await store.write(tenant, blob_id, number, data)
        parts = parts.plus(number, len(data))

    async with upload.arriving():
        async for chunk in http.stream():
            form.feed(chunk)
            upload.hold(len(form.data))
            if len(form.data) >= PART_BYTES:
                await store_part()
                upload.start_over()
    if form.data:
        await store_part()
    return parts


def too_large() -> HttpError:
    return HttpError(413, f"the file is larger than the limit of {MAX_FILE_BYTES} bytes; split it", "file")
