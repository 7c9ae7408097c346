"""Separate prefill on the library's disaggregated requests."""

import pytest
from msgspec.structs import replace

from stopline.deployments.fleet.routing.sources import reading
from stopline.deployments.messages.errors import StartupError
from tests.support.lending import borrowing, read
from tests.support.sequences import recite
from tests.support.tensorrt_host import NEWEST, OLDEST, library

PEERS = library.llmapi.transceiver.PEERS


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_a_split_answer_is_the_same_and_any_failure_costs_only_time(start, version):
    PEERS.clear()
    reader, decoder = start(version, role="prefill"), start(version, role="decode")
    transceiver, request = next(iter(PEERS.values())), recite("6", 40, padding=100, cache_seed=b"salt")
    loan = await read(reader, request)
    assert len(transceiver.held) == 1
    split = await decoder.run(borrowing(request, loan))
    assert (split.admission.fetched_tokens, transceiver.held) == (102, [])
    assert split.token_ids == (await decoder.run(request)).token_ids
    assert decoder.steps[0].lending.terms is None

    ends_at_once = replace(request, ending_ids=(split.token_ids[0],))
    answer = await decoder.run(borrowing(ends_at_once, await read(reader, ends_at_once)))
    assert (answer.token_ids, transceiver.held) == (split.token_ids[:1], [])

    spent = await decoder.run(borrowing(request, loan, patience_s=0.05))
    loan = await read(reader, request)
    del PEERS[transceiver.state]
    for answer in (spent, await decoder.run(borrowing(request, loan))):
        assert (answer.token_ids, answer.admission.fetched_tokens) == (split.token_ids, 0)

    # Nothing but the first token travels, so these run whole.
    for fields in ({"sampling": {"logprobs": 1}}, {"grammar": "start: /.+/"}):
        assert await read(reader, recite("6", padding=100, **fields)) is None
    # An answer that moves here has its prompt cached first.
    moving = recite("6", padding=200)
    assert not (await decoder.run(reading(moving))).token_ids
    assert (await decoder.run(moving)).admission.cached_tokens == 192


async def test_an_answer_that_could_not_go_on_is_not_taken_over(start):
    taker, grammar = start(NEWEST, prompt_lookup_tokens=2), "start: /.+/"
    assert (await taker.run(recite("6", grammar=grammar, output_ids=recite("6").prompt_ids[1:]))).failure
    assert (await taker.run(reading(recite("6", grammar=grammar)))).failure
    assert not (await taker.run(reading(recite("6")))).failure
    seeded = recite("6", sampling={"temperature": 1, "seed": 1})
    assert (await taker.run(reading(seeded))).failure.field == "seed"
    assert not (await start(NEWEST).run(reading(recite("6", grammar=grammar)))).failure


async def test_what_cannot_be_split_is_refused_by_name(start, prebuilt):
    with pytest.raises(StartupError, match="prefill_replicas cannot be used with tensorrt_engine_dir"):
        start(role="decode", tensorrt_engine_dir=prebuilt)
