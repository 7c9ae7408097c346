"""/v1/batches."""

import time
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.body import read_request
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.keys import name_tenant
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.batches import files
from stopline.app.api.openai.batches.listing import PageQuery, make_id
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import Body, Whole
from stopline.app.batch.lines import Endpoint
from stopline.app.batch.results import TokenCounts
from stopline.app.store.errors import not_found
from stopline.app.store.sql import batches
from stopline.app.store.sql.batches import StoredBatch
from stopline.app.store.worker import Worker

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIMED = ("in_progress", "completed", "failed", "expired", "cancelling", "cancelled")


class OutputLifetime(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=files.MIN_LIFETIME_S, le=files.MAX_LIFETIME_S), Whole]


class BatchRequest(Body):
    input_file_id: str
    """A file that was uploaded with the purpose `batch`."""
    endpoint: Endpoint
    """The `url` of every line."""
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,5}[smhd]$")
    """Lines that have not run by then go to the error file. Such as `24h`, `90m` or `7d`."""
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
            Field(max_length=16),
        ]
        | None
    ) = None
    output_expires_after: OutputLifetime | None = None
    """How long the output file and the error file are kept."""

    def to_batch(self) -> StoredBatch:
        window_s = int(self.completion_window[:-1]) * _SECONDS[self.completion_window[-1]]
        return StoredBatch(
            id=make_id("batch_"),
            endpoint=self.endpoint,
            input_file_id=self.input_file_id,
            completion_window=self.completion_window,
            metadata=self.metadata,
            deadline=time.time() + window_s,
            output_lifetime_s=self.output_expires_after.seconds if self.output_expires_after else None,
        )


def routes(models: ModelRegistry, worker: Worker) -> list[BaseRoute]:
    store = worker.store

    @takes(BatchRequest)
    async def create(http: Request) -> Response:
        """Runs a file of requests on spare capacity."""
        body, tenant = await read_request(http, BatchRequest, models.settings), name_tenant()
        blob_ids = {kind: make_id("file-") for kind in ("output", "error")}
        model = next(iter(models.list_origins()), "")
        if (added := await store.run(tenant, batches.add, body.to_batch(), blob_ids, model)) is None:
            raise not_found("file", body.input_file_id, "input_file_id")
        worker.start(added[1])
        return JsonResponse(_describe(added[0]))

    async def list_batches(http: Request) -> Response:
        """The caller's batches, newest first."""
        page = PageQuery.read(http, 20, 100)
        found = await store.run(name_tenant(), batches.list_page, page.after, page.limit + 1)
        return page.reply([_describe(batch) for batch in found])

    async def retrieve(http: Request) -> Response:
        """A batch's status and counts."""
        batch_id = http.path_params["batch_id"]
        if (batch := await store.run(name_tenant(), batches.get, batch_id)) is None:
            raise not_found("batch", batch_id)
        return JsonResponse(_describe(batch))

    async def cancel(http: Request) -> Response:
        """Stops a batch. The results that it has are kept."""
        batch_id = http.path_params["batch_id"]
        if (batch := await store.run(name_tenant(), batches.cancel, batch_id)) is None:
            raise not_found("batch", batch_id)
        if batch.status not in ("cancelling", "cancelled"):
            raise HttpError(409, f"the batch has already ended, as {batch.status!r}")
        return JsonResponse(_describe(batch))

    return [
        *files.routes(store),
        Route("/v1/batches", create, methods=["POST"]),
        Route("/v1/batches", list_batches),
        Route("/v1/batches/{batch_id}", retrieve),
        Route("/v1/batches/{batch_id}/cancel", cancel, methods=["POST"]),
    ]


def _describe(batch: StoredBatch) -> dict[str, Any]:
    times, tokens = {status: int(at) for status, at in batch.times.items()}, TokenCounts(*batch.tokens)
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.problems} if batch.problems else None,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.file_ids.get("output"),
        "error_file_id": batch.file_ids.get("error"),
        "completion_window": batch.completion_window,
        "created_at": times["validating"],
        "expires_at": int(batch.deadline),
        "finalizing_at": times.get("completed"),
        **{f"{status}_at": times.get(status) for status in _TIMED},
        "request_counts": {
            "total": batch.num_lines,
            "completed": batch.num_completed,
            "failed": batch.num_failed,
        },
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        },
        "metadata": batch.metadata,
    }
