"""The models that generate: `ensemble`, `tensorrt_llm_bls` and `tensorrt_llm`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

import msgspec

from stopline.app.api.generation.refusals import check_early, in_senders_words
from stopline.app.api.triton.models.base import InferContext, Response, Responses, TritonModel
from stopline.app.api.triton.models.batch import InputBatch
from stopline.app.api.triton.models.inputs import GenerationInputs
from stopline.app.api.triton.models.outputs import COMMON_OUTPUTS, ID_OUTPUTS, TEXT_OUTPUTS, OutputWriter
from stopline.app.api.triton.models.requests import make_requests
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Delta, Request


def _respond(batch: InputBatch[GenerationInputs], context: InferContext, *, answers_ids: bool) -> Responses:
    service, options = context.service, batch.rows[0]
    requests = make_requests(batch, context.arrival, service.settings, can_stream=context.can_stream)
    for request in requests:
        check_early(request, service, batch.sent_names)
    # With Triton's defaults `end_id` replaces the model's ends, so the stop stage takes it for a request's.
    eos_ids = service.model.eos_token_ids if service.settings.triton_defaults else ()
    as_ids = answers_ids and options.input_ids is not None
    writer = OutputWriter(options, requests, as_ids=as_ids, eos_ids=eos_ids)
    deltas = service.generate(requests[0]) if len(requests) == 1 else _interleave(service, requests)
    deltas = in_senders_words(deltas, batch.sent_names)
    if not context.can_stream:
        return _write(deltas, writer, group_size=writer.num_choices)
    return _write(deltas, writer, group_size=requests[0].n if requests[0].beams else 1)


async def _write(deltas: AsyncGenerator[Delta, None], writer: OutputWriter, group_size: int) -> Responses:
    """Each response covers `group_size` neighbouring choices. More than one come whole."""
    num_unfinished = writer.num_choices
    groups: dict[int, list[Delta]] = {}
    async with aclosing(deltas):
        async for delta in deltas:
            writer.note_admission(delta)
            if not writer.shows(delta):
                continue
            num_unfinished -= delta.finish is not None
            key = delta.index // group_size
            groups.setdefault(key, []).append(delta)
            if len(groups[key]) == group_size:
                group = sorted(groups.pop(key), key=lambda member: member.index)
                yield Response(writer.write(group), is_final=num_unfinished == 0)


async def _interleave(service: Service, rows: list[Request]) -> AsyncGenerator[Delta, None]:
    """Runs requests of one prompt each as if they were one: any refusal comes before the first delta."""
    arrived: asyncio.Queue[Delta | Exception | None] = asyncio.Queue(len(rows))
    unheard = set(range(len(rows)))

    async def run(row: int, request: Request) -> None:
        try:
            async with aclosing(service.generate(request)) as deltas:
                async for delta in deltas:
                    unheard.discard(row)
                    await arrived.put(msgspec.structs.replace(delta, index=row * request.n + delta.index))
        except Exception as error:
            await arrived.put(error)
        else:
            await arrived.put(None)

    tasks = [asyncio.create_task(run(row, request)) for row, request in enumerate(rows)]
    held: list[Delta] = []
    num_running = len(tasks)
    try:
        while num_running:
            item = await arrived.get()
            if isinstance(item, Exception):
                raise item
            if item is None:
                num_running -= 1
            else:
                held.append(item)
            if not unheard:
                for delta in held:
                    yield delta
                held.clear()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


TEXT_MODEL = TritonModel(
    kind=GenerationInputs,
    unlisted=("input_", "request_output_len", "runtime_", "len_penalty", "streaming", "sampling_param_"),
    required=("text_input",),
    outputs=(*TEXT_OUTPUTS, *COMMON_OUTPUTS),
    is_decoupled=True,
    respond=partial(_respond, answers_ids=False),
)
ENGINE_MODEL = TritonModel(
    kind=GenerationInputs,
    required=(),
    outputs=(*ID_OUTPUTS, *TEXT_OUTPUTS, *COMMON_OUTPUTS),
    is_decoupled=True,
    respond=partial(_respond, answers_ids=True),
)
