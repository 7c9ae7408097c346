"""/v1/files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.keys import name_tenant
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.batches.listing import PageQuery, make_id
from stopline.app.api.openai.batches.upload import FileForm, receive_file
from stopline.app.api.schema.validation import warn_unknown
from stopline.app.store.client import Store
from stopline.app.store.errors import not_found
from stopline.app.store.sql import files
from stopline.app.store.sql.files import StoredFile
from stopline.deployments.messages.errors import RequestError, ServingError

MIN_LIFETIME_S, MAX_LIFETIME_S = 3600, 30 * 86400
_WRITE_BYTES = 2**17  # other replies share the connection to the proxy


def routes(store: Store) -> list[BaseRoute]:
    async def find(http: Request) -> StoredFile:
        file_id = http.path_params["file_id"]
        if (file := await store.run(name_tenant(), files.get, file_id)) is None:
            raise not_found("file", file_id)
        return file

    async def erase(tenant: str, file_id: str) -> None:
        with suppress(ServingError):  # a sweep will do it
            await asyncio.shield(store.erase(tenant, file_id))

    async def create(http: Request) -> Response:
        """Uploads a batch's input, as multipart/form-data with the fields file and purpose."""
        tenant, file_id = name_tenant(), make_id("file-")
        form = FileForm(http.headers.get("content-type", ""))
        await store.run(tenant, files.check_room)
        try:
            parts = await receive_file(http, form, store, tenant, file_id)
            lifetime_s = _read_fields(form.finish())
        except BaseException:
            await erase(tenant, file_id)
            raise
        file = StoredFile(file_id, form.filename or "", "batch", parts)
        return JsonResponse(_describe(await store.run(tenant, files.add, file, lifetime_s)))

    async def list_files(http: Request) -> Response:
        """The caller's files."""
        page, purpose = PageQuery.read(http, 10_000, 10_000), http.query_params.get("purpose")
        if (order := http.query_params.get("order", "desc")) not in ("asc", "desc"):
            raise RequestError("order must be 'asc' or 'desc'", "order")
        tenant = name_tenant()
        found = await store.run(tenant, files.list_page, purpose, page.after, page.limit + 1, order == "asc")
        return page.reply([_describe(file) for file in found])

    async def retrieve(http: Request) -> Response:
        """A file's name and size."""
        return JsonResponse(_describe(await find(http)))

    async def download(http: Request) -> Response:
        """A file's contents."""
        file = await find(http)
        first = await store.read(file.id, file.parts.numbers[0])  # so that a failure can be the status

        async def read(data: bytes) -> AsyncIterator[bytes]:
            for place, number in enumerate(file.parts.numbers):
                data = await store.read(file.id, number) if place else data
                for start in range(0, len(data), _WRITE_BYTES):
                    yield data[start : start + _WRITE_BYTES]

        headers = {"Content-Length": str(file.parts.num_bytes), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(read(first), headers=headers, media_type="application/octet-stream")

    async def delete(http: Request) -> Response:
        """Deletes a file. A batch that reads it goes on."""
        tenant, file_id = name_tenant(), http.path_params["file_id"]
        if (may_erase := await store.run(tenant, files.delete, file_id)) is None:
            raise not_found("file", file_id)
        if may_erase:
            await erase(tenant, file_id)
        return JsonResponse({"id": file_id, "object": "file", "deleted": True})

    return [
        Route("/v1/files", create, methods=["POST"]),
        Route("/v1/files", list_files),
        Route("/v1/files/{file_id}", retrieve),
        Route("/v1/files/{file_id}", delete, methods=["DELETE"]),
        Route("/v1/files/{file_id}/content", download),
    ]


def _read_fields(fields: dict[str, str]) -> int | None:
    """Returns the seconds for which the file is to be kept, if they are given."""
    if (purpose := fields.pop("purpose", "")) != "batch":
        raise RequestError(f"purpose is {purpose[:40]!r}, but only 'batch' is supported", "purpose")
    if fields.pop("expires_after[anchor]", "created_at") != "created_at":
        raise RequestError("expires_after[anchor] must be 'created_at'", "expires_after")
    seconds = fields.pop("expires_after[seconds]", None)
    warn_unknown(list(fields))
    if seconds is None:
        return None
    if not (seconds.isdecimal() and MIN_LIFETIME_S <= float(seconds) <= MAX_LIFETIME_S):
        message = f"expires_after[seconds] must be from {MIN_LIFETIME_S} to {MAX_LIFETIME_S}"
        raise RequestError(message, "expires_after")
    return int(float(seconds))


def _describe(file: StoredFile) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.parts.num_bytes,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
