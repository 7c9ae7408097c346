"""Separate prefill, on the library's disaggregated requests. Its ranks move the KV themselves.

The prefill group draws the first token, and only that and the blocks travel. So a sequence is split only if
its sampling keeps no state. Its loan is good for one request, until the lender's timeout frees the blocks.
"""

import asyncio
import dataclasses
import logging
import secrets
import time
from typing import Any

import msgspec

from stopline.deployments.engine.tensorrt.llm.arguments import TRANSFER_TIMEOUT_S
from stopline.deployments.engine.tensorrt.llm.client import (
    DisaggregatedParams,
    LibraryClient,
    LibraryRequestError,
)
from stopline.deployments.engine.tensorrt.requests.gate import Gate
from stopline.deployments.engine.tensorrt.sampling.support import list_fields, refusal
from stopline.deployments.messages import Admission, Loan, Output, SequenceRequest
from stopline.deployments.messages.errors import one_line

logger = logging.getLogger(__name__)


def can_split(request: SequenceRequest) -> bool:
    return not list_fields(request) and request.sampling.prompt_logprobs is None


def check_movable(library: LibraryClient, request: SequenceRequest) -> None:
    """Refuses to cache an answer that could not go on here, so that it stays where it is.

    Only our processor can take up a grammar or a seed's draws in mid-answer.
    """
    if library.obstacle and library.role != "prefill":
        if request.grammar is not None:
            raise refusal("grammar", library.obstacle)
        if "seed" in list_fields(request):
            raise refusal("seed", library.obstacle)


async def read_prompt(library: LibraryClient, gate: Gate, request: SequenceRequest) -> list[Output]:
    """The outputs of a sequence that `is_lending`. On a prefill group the first may be a loan.

    Elsewhere the prompt is only cached, for an answer that is about to move here.
    """
    token_ids, salt, began_at = (
        request.prompt_ids + request.output_ids,
        request.cache_seed.hex(),
        time.monotonic(),
    )
    lends = library.role == "prefill"
    if lends and not can_split(request):
        return [Output(0, [], True, admission=Admission())]
    params = _make_params("context_only", _number_request(library)) if lends else None
    async with gate.admit(len(token_ids) + 1):
        queued_s = time.monotonic() - began_at
        result = library.generate(
            token_ids, 1, request.sampling, None, salt or None, False, request.adapter, disaggregated=params
        )
        try:
            await result.aresult()
        finally:
            if not result.finished:
                result.abort()
    admission = Admission(cached_tokens=min(result.cached_tokens, len(request.prompt_ids)), queued_s=queued_s)
    outputs = [Output(0, [], True, admission=admission)]
    if params and (made := result.outputs[0].disaggregated_params):
        fields = {name: value for each in (params, made) for name, value in _list_fields(each)}
        del fields["request_type"]
        loan = Loan(msgspec.msgpack.encode((library.release.version, fields)), len(token_ids))
        outputs.insert(0, Output(0, [], admission=admission, loan=loan))
    return outputs


def read_loan(library: LibraryClient, request: SequenceRequest, waited_s: float) -> Any:
    """The parameters of the request that takes over the lender's blocks, or None to compute them."""
    loan = request.loan
    if loan is None or library.role != "decode" or not can_split(request):
        return None
    # Asked for blocks that it has freed, a lender never answers.
    if waited_s > TRANSFER_TIMEOUT_S / 2 or loan.num_tokens != len(request.prompt_ids) + len(
        request.output_ids
    ):
        return None
    try:
        version, fields = msgspec.msgpack.decode(loan.terms, type=tuple[str, dict[str, Any]])
    except msgspec.DecodeError:
        return None
    return _make_params("generation_only", fields) if version == library.release.version else None


async def has_arrived(result: Any, patience_s: float) -> bool:
    """Waits for a borrowing request's first response, which repeats the lender's token."""
    try:
        await asyncio.wait_for(anext(result), min(patience_s, TRANSFER_TIMEOUT_S))
    except (asyncio.TimeoutError, LibraryRequestError) as error:
        logger.warning("Blocks could not be fetched, and will be computed: %s", one_line(error))
        return False
    return True


def _make_params(request_type: str, fields: dict[str, Any]) -> Any:
    return DisaggregatedParams(request_type=request_type, **fields)


def _number_request(library: LibraryClient) -> dict[str, int]:
    """Both engines then know it by this id, which must be no other request's, and above their own ones."""
    return {"disagg_request_id": 2**62 + secrets.randbits(62)} if library.release.shares_request_ids else {}


def _list_fields(params: Any) -> list[tuple[str, Any]]:
    pairs = ((field.name, getattr(params, field.name)) for field in dataclasses.fields(params))
    return [(name, value) for name, value in pairs if value is not None]
