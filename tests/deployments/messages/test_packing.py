import asyncio
import time

import msgspec

from stopline.deployments.engine.mpi.intake import Intake
from stopline.deployments.messages import Job, Packed, PreparedPrompt, Sampling, SequenceRequest
from stopline.deployments.messages.packing import Packer, Unpacker

PROMPT = PreparedPrompt(token_ids=list(range(5000)), max_tokens=9, grammar="start: /a+/")
JOB = Job(
    id="job",
    arrived_at=0,
    model_identity="model",
    prompts=[PROMPT],
    sampling=Sampling(logit_bias=dict.fromkeys(range(49152), 1.0), bad_words=("a",), top_p=0.5),
)


def over_the_wire(packed):
    encoded = msgspec.msgpack.encode(packed)
    return len(encoded), msgspec.msgpack.decode(encoded, type=Packed)


def choices(count, output_ids=(), first_key=0):
    return {first_key + seed: JOB.sequence(PROMPT, list(output_ids), 9, seed=seed) for seed in range(count)}


def test_what_choices_share_is_sent_once_and_stays_shared():
    size_of_one, _ = over_the_wire(Packer().pack(choices(1)))
    size, packed = over_the_wire(Packer().pack(choices(128)))
    received = dict(Unpacker().unpack(packed))
    assert size < size_of_one + 128 * 100
    assert [received[0], received[127]] == [choices(128)[0], choices(128)[127]]
    assert received[0].sampling.logit_bias is received[127].sampling.logit_bias


def test_later_rounds_carry_only_what_is_new():
    packer, unpacker = Packer(), Unpacker()
    for length in range(4):
        sequences = choices(2, range(length))
        size, packed = over_the_wire(packer.pack(sequences))
        assert dict(unpacker.unpack(packed)) == sequences
        assert (size < 200) == (length > 0)


def test_a_lone_first_sequence_goes_whole_and_rounds_may_follow_it():
    packer, unpacker, sizes = Packer(), Unpacker(), []
    for length, count in enumerate([1, 2, 1, 2]):
        sequences = choices(count, range(length))
        size, packed = over_the_wire(packer.pack(sequences))
        assert dict(unpacker.unpack(packed)) == sequences
        assert (len(packed.sequences[0]) == 1) == (length == 0)
        sizes.append(size)
    assert max(sizes[2:]) < 200


def test_a_required_field_is_sent_whatever_its_value():
    sequences = dict.fromkeys([0, 1], SequenceRequest(prompt_ids=[], max_tokens=0))
    assert dict(Unpacker().unpack(Packer().pack(sequences))) == sequences


def test_no_sampling_field_has_the_name_of_a_sequence_field():
    assert set(Sampling.__struct_fields__).isdisjoint(SequenceRequest.__struct_fields__)


async def test_a_large_request_takes_turns_with_the_loop_and_with_later_requests():
    taken = []

    def submit(sequence_id, request):
        taken.append(sequence_id)
        time.sleep(0.002)

    intake = Intake(submit)
    intake.add(Packer().pack(choices(100)))
    intake.add(Packer().pack(choices(1, first_key=1000)))
    intake.discard(range(10, 100))
    assert len(taken) <= 2
    for _ in range(200):
        await asyncio.sleep(0)
    assert sorted(taken) == [*range(10), 1000]
    assert taken.index(1000) <= 3
