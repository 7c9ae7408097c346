"""Real caches, sockets and threads, with each group's rank 0 on the test's loop."""

import asyncio
import random
import socket
import threading

import msgspec
import pytest
from msgspec.structs import replace

from stopline.deployments.channel.tls import make_client_context
from stopline.deployments.engine.pytorch.kernels.cpu.attention import NativeCache
from stopline.deployments.engine.transfer import inventory, wire
from stopline.deployments.engine.transfer.rows import ByteRange, RowPart, plan_ranges
from stopline.deployments.messages import QueueKey
from stopline.deployments.messages.errors import StartupError
from tests.support import tiny_models
from tests.support.lending import Member, ask, borrowing, read, start_reading
from tests.support.sequences import start_group
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {case: tmp_path_factory.mktemp(case) for case in ("llama", "gemma3", "mistral")}
    for case, folder in folders.items():
        tiny_models.save_checkpoint(case, folder)
    return folders


@pytest.fixture
async def start(checkpoints, monkeypatch):
    monkeypatch.setattr(inventory, "_PIECE_BLOCKS", 2)
    members = []

    def start(case="llama", **settings):
        members.append(Member(checkpoints[case], **settings))
        return members[-1]

    yield start
    for member in members:
        member.close()


def same(answer, other):
    scores = [each.value for each in other.logprobs]
    return answer.token_ids == other.token_ids and [each.value for each in answer.logprobs] == pytest.approx(
        scores, abs=1e-4
    )


@pytest.mark.parametrize(
    ("case", "is_native"), [("llama", True), ("llama", False), ("gemma3", True), ("mistral", True)]
)
async def test_fetched_blocks_give_the_same_answer(start, monkeypatch, case, is_native):
    if not is_native:
        monkeypatch.setattr(NativeCache, "can_hold", lambda layer: False)
        monkeypatch.setattr(
            "stopline.deployments.engine.pytorch.loading.startup.find_decoder", lambda *_: None
        )
    lender, borrower, request = start(case), start(case), ask(150)
    await borrower.run(ask(90, seed=1))  # so that the two number their blocks differently
    expected = await lender.run(request)
    answer = await borrower.run(borrowing(request, lender.lend(150)))
    assert same(answer, expected)
    assert (answer.admission.cached_tokens, answer.admission.fetched_tokens) == (144, 144)
    assert any(step.cache for step in borrower.steps[-7:])  # the routers hear of them
    await borrower.check_idle()


async def test_chunks_travel_while_later_ones_are_read_and_streams_go_on(start):
    lender, borrower, request = start(max_batch_tokens=32), start(), ask(200)
    await eventually(lambda: lender.steps)
    lender.pause()
    lender.resume()
    lender.engine.step_s = 60
    loan, read_answer = await start_reading(lender, request)
    answers = borrower.submit(*[borrowing(request, loan)] * 3)
    await eventually(lambda: any(pull._fetched for pull in borrower.blocks._pulls.values()))
    assert len((await borrower.run(ask(20, seed=1))).token_ids) == 6
    assert len(borrower.blocks._pulls) == 1
    assert not (read_answer.is_over or answers[0].outputs)
    lender.pause()
    lender.resume()
    await borrower.until(lambda: all(each.is_over for each in answers))
    assert [each.admission.fetched_tokens for each in answers] == [192, 0, 0]
    assert [each.admission.cached_tokens for each in answers] == [192] * 3
    assert same(answers[2], await lender.run(request))
    assert not read_answer.token_ids


@pytest.mark.parametrize("fault", ["dies", "gives up", "hangs", "is left"])
async def test_a_lender_that_fails_midway_costs_only_time(start, fault):
    lender, borrower, request = start(max_batch_tokens=64), start(), ask(200)
    expected = await start().run(request)
    lender.pause()
    lender.resume()
    lender.engine.step_s = 60
    loan, read_answer = await start_reading(lender, request)
    [answer] = borrower.submit(borrowing(request, loan, 0.3 if fault == "hangs" else 60))
    await eventually(lambda: any(len(pull._fetched) == 4 for pull in borrower.blocks._pulls.values()))
    if fault == "dies":
        lender.blocks._server.close()
    elif fault == "gives up":
        lender.abort(read_answer)
        lender.pause()
        lender.resume()
    elif fault == "is left":
        borrower.abort(answer)
        await borrower.check_idle()
        [answer] = borrower.submit(request)
    await borrower.until(lambda: answer.is_over)
    assert same(answer, expected)
    assert answer.admission.cached_tokens == 64
    await borrower.check_idle()


@pytest.mark.parametrize(("tenant", "most"), [("", 20), ("another", 150)])
async def test_a_fetch_waits_for_room_just_as_its_sequence_would(start, tenant, most):
    def ask_at(arrived_at, length, key=""):
        return ask(length, arrived_at, max_tokens=most, queue_key=QueueKey(key, 0, arrived_at))

    lender, borrower, request = start(), start(kv_cache_memory=1_600_000), ask_at(10, 200, tenant)
    request = replace(request, max_tokens=6)
    loan = await read(lender, request)
    earlier = borrower.submit(*(ask_at(at, 100) for at in range(1, 6)))
    await borrower.until(lambda: earlier[0].token_ids)
    borrower.engine.step_s = 0.005
    answer, *later = borrower.submit(borrowing(request, loan), *(ask_at(at, 100) for at in range(11, 19)))
    await borrower.until(lambda: answer.token_ids)
    assert answer.admission.fetched_tokens == 192
    assert any(each.is_over for each in earlier) == (not tenant)  # another tenant's makes them give way
    assert tenant or not later[-1].token_ids
    for each in (*earlier, answer, *later):
        borrower.abort(each)
    await borrower.check_idle()


async def test_flex_work_gives_way_to_a_fetch_even_if_it_lacks_the_same_blocks(start):
    lender, borrower, request = start(), start(kv_cache_memory=800_000), ask(200)
    loan, flex = await read(lender, request), QueueKey(is_flex=True)
    others = borrower.submit(*(ask(100, seed, max_tokens=100, queue_key=flex) for seed in range(1, 9)))
    await borrower.until(lambda: others[0].token_ids)
    others += borrower.submit(borrowing(replace(request, queue_key=flex), loan))
    [answer] = borrower.submit(borrowing(request, loan))
    await borrower.until(lambda: answer.is_over)
    assert (answer.admission.fetched_tokens, any(each.is_over for each in others[:-1])) == (192, False)
    for each in others:
        borrower.abort(each)
    await borrower.check_idle()


async def test_prompts_that_part_after_a_shared_start_are_each_fetched_whole(start):
    lender, borrower, first = start(), start(), ask(200)
    second = replace(first, prompt_ids=first.prompt_ids[:100] + ask(100, 1).prompt_ids)
    loans = [await read(lender, each) for each in (first, second)]
    answers = borrower.submit(*map(borrowing, (first, second), loans))
    await borrower.until(lambda: all(each.is_over for each in answers))
    counts = [(each.admission.cached_tokens, each.admission.fetched_tokens) for each in answers]
    assert counts == [(192, 192), (192, 96)]
    await borrower.check_idle()


async def test_blocks_cross_only_between_equal_seeds_and_caches(start):
    lender, borrower, request = start(), start(), ask(100, cache_seed=b"one tenant")
    loan = await read(lender, request)
    for member, other in [
        (borrower, replace(request, cache_seed=b"another")),
        (start(quantization="int8"), request),
        (start(max_seq_len=200), request),
    ]:
        assert (await member.run(borrowing(other, loan))).admission.cached_tokens == 0
    assert not (await borrower.run(borrowing(ask(99, 1), replace(loan, terms=b"\x01")))).failure
    assert (await borrower.run(borrowing(request, loan))).admission.fetched_tokens == 96


async def test_a_caller_without_the_secret_gets_nothing(start):
    lender = start()
    loan = await read(lender, ask(100))
    [(address, _)] = msgspec.msgpack.decode(loan.terms, type=wire.Lender).ranks

    def call(secret):
        plain = socket.create_connection((address.host, address.port), 5)
        with make_client_context(address).wrap_socket(plain) as connection:
            connection.sendall(secret)
            wire.send(connection, wire.Ask(0, [b"unknown"], [ByteRange(0, 0, 1)], b"", 0))
            return wire.receive(connection, list[int])

    assert await asyncio.to_thread(call, address.secret) == []
    with pytest.raises(OSError):
        await asyncio.to_thread(call, bytes(32))


async def test_a_block_that_is_evicted_while_it_is_read_is_not_sent(start):
    lender = start()
    await read(lender, ask(40))
    stock, is_reading, may_go_on = lender.blocks.inventory, threading.Event(), threading.Event()
    keys, read_rows = list(stock._entries), stock.memory.read
    stock.memory.read = lambda *call: (is_reading.set(), may_go_on.wait(), read_rows(*call))[-1]
    task = asyncio.get_running_loop().run_in_executor(None, stock.read, 0, [each for _, each in keys])
    await eventually(is_reading.is_set)
    block = stock._entries[keys[0]].block
    stock.evict(keys[:1])
    stock.store([(*keys[0], block)])
    may_go_on.set()
    assert (await task)[0] == [1]


@pytest.mark.parametrize("case", ["llama", "gemma3"])
async def test_evicted_blocks_come_back_from_main_memory(start, case):
    small = {"kv_cache_memory": 800_000 if case == "llama" else 250_000}
    member, request = start(case, kv_cache_host_memory="8MiB", **small), ask(200)
    expected = await member.run(request)
    for seed in range(1, 5):
        await member.run(ask(250, seed, max_tokens=1))
    assert len(member.blocks.inventory._host) > 24
    borrowed = await start(case).run(borrowing(request, member.lend(200)))
    again = await member.run(request)
    assert same(again, expected)
    assert same(borrowed, expected)
    assert (again.admission.cached_tokens, again.admission.fetched_tokens) == (192, 0)
    assert borrowed.admission.fetched_tokens == 192
    await member.check_idle()


async def test_any_traffic_between_small_caches_keeps_every_answer_and_block(start):
    generator, host_bytes = random.Random(0), 300_000
    members = [start(kv_cache_memory=900_000, kv_cache_host_memory=host_bytes) for _ in range(2)]
    requests = [ask(generator.randrange(20, 200), seed % 3, max_tokens=3) for seed in range(8)]
    requests.append(ask(150))
    expected = await start().run_all(*requests)
    await members[0].run(requests[-1])
    sent = [(await members[1].run(borrowing(requests[-1], members[0].lend(200))), expected[-1])]
    for _ in range(60):
        generator.shuffle(members)
        number = generator.randrange(len(requests))
        [answer] = members[0].submit(borrowing(requests[number], members[1].lend(200), 0.5))
        await asyncio.sleep(generator.random() / 100)
        if generator.random() < 0.2:
            members[0].abort(answer)
        else:
            sent.append((answer, expected[number]))
    await eventually(lambda: all(answer.is_over for answer, _ in sent))
    assert all(same(*pair) for pair in sent)
    assert sum(answer.admission.fetched_tokens for answer, _ in sent) > 100
    for member in members:
        await member.check_idle()
        assert sum(row.nbytes for row in member.blocks.inventory._host.values()) <= host_bytes


async def test_a_setting_that_needs_blocks_to_move_is_refused_by_name(start, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("mamba", vocab_size=99, hidden_size=16, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"^prefill_replicas cannot be used .* recurrent layers"):
        Member(tmp_path, role="decode")
    with pytest.raises(StartupError, match=r"^kv_cache_host_memory cannot be used .* prefix_caching is off"):
        start(kv_cache_host_memory=10**6, prefix_caching=False)


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1), (3, 2), (2, 12), (12, 4)])
def test_ranges_bring_each_rank_its_own_heads(sizes):
    def split(size):
        """Six heads, with copies beyond six ranks, and a second tensor that every rank has whole."""
        bounds = [
            (rank * 6 // size, max(1, (rank + 1) * 6 // size - rank * 6 // size)) for rank in range(size)
        ]
        return [[RowPart(*each, 2), RowPart(0, 2, 3)] for each in bounds]

    def row(parts):
        return [
            (tensor, head, byte)
            for tensor, (first, count, size) in enumerate(parts)
            for head in range(first, first + count)
            for byte in range(size)
        ]

    lenders, borrowers = map(split, sizes)
    for rank, own in enumerate(borrowers):
        built = [None] * len(row(own))
        for holder, ranges in plan_ranges(own, lenders, rank).items():
            for source, target, size in ranges:
                built[target : target + size] = row(lenders[holder])[source : source + size]
        assert built == row(own)


async def test_blocks_cross_between_tensor_parallel_sizes(start, checkpoints):
    settings = {"engine": "pytorch", "device": "cpu", "kv_cache_memory": "8MiB", "threads_per_rank": 1}
    split = await start_group(checkpoints["llama"], 256, "127.0.0.1", tensor_parallel_size=2, **settings)
    try:
        whole = start()
        for seed, (lender, borrower) in enumerate([(split, whole), (whole, split)]):
            request = ask(150, seed)
            answer = await borrower.run(borrowing(request, await read(lender, request)))
            assert answer.admission.fetched_tokens == 144
            assert same(answer, await start().run(request))
    finally:
        await split.engine.close()
