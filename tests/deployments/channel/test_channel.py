import asyncio
import contextlib

import msgspec
import pytest
import zmq
import zmq.utils.z85

from stopline.deployments.channel import Inbox, Outbox
from stopline.deployments.channel import inbox as inbox_module
from stopline.deployments.messages import Cancel, Done, Failure
from stopline.deployments.messages.errors import RequestError, ServingError
from tests.support.waiting import eventually


@pytest.fixture
async def inbox(monkeypatch):
    monkeypatch.setattr(inbox_module, "PROBE_S", 0.02)
    with contextlib.closing(Inbox(str, "127.0.0.1", "sending")) as inbox:
        yield inbox


@pytest.fixture
async def outbox():
    with contextlib.closing(Outbox()) as outbox:
        yield outbox


async def send_all(outbox, route, rows):
    with outbox.open(route, lambda: None) as sender:
        for row in rows:
            sender.send(row)
        return Done(sender.num_rows)


async def test_rows_that_trail_the_result_are_waited_for(inbox, outbox):
    rows = [str(number) for number in range(5000)]
    received = []
    with inbox.subscribe(received.append) as subscription:
        await subscription.follow(send_all(outbox, subscription.route, rows))
    assert received == rows


async def test_rows_of_one_pass_share_a_frame_and_reach_their_own_calls(inbox, outbox, monkeypatch):
    frames, decode = [], inbox._decode
    monkeypatch.setattr(inbox, "_decode", lambda frame: frames.append(frame) or decode(frame))
    first, second = [], []
    with inbox.subscribe(first.append) as one, inbox.subscribe(second.append) as other:
        await asyncio.gather(
            one.follow(send_all(outbox, one.route, "ab")), other.follow(send_all(outbox, other.route, "c"))
        )
    assert (first, second, len(frames)) == (["a", "b"], ["c"], 1)


async def test_a_call_that_runs_twice_repeats_no_row(inbox, outbox):
    received = []

    async def twice(route):
        await send_all(outbox, route, "ab")
        return await send_all(outbox, route, "abc")

    with inbox.subscribe(received.append) as subscription, pytest.raises(ServingError, match="lost"):
        await subscription.follow(twice(subscription.route))
    assert received == ["a", "b"]


async def test_rows_that_never_come_are_an_error(inbox, monkeypatch):
    monkeypatch.setattr(inbox_module, "LATE_ROWS_S", 0.01)
    with inbox.subscribe(print) as subscription, pytest.raises(ServingError, match="lost"):
        await subscription.follow(asyncio.sleep(0, Done(num_rows=1)))


async def test_a_sender_that_vanishes_fails_a_call_that_would_never_return(inbox, outbox):
    async def vanish(route):
        with outbox.open(route, lambda: None):
            await asyncio.sleep(0.2)
            outbox.close()
            await asyncio.Event().wait()

    with inbox.subscribe(print) as subscription, pytest.raises(ServingError, match="sending replica died"):
        await subscription.follow(vanish(subscription.route))


async def test_a_refusal_is_raised(inbox):
    with inbox.subscribe(print) as subscription, pytest.raises(RequestError, match="no good"):
        await subscription.follow(asyncio.sleep(0, Failure("invalid", "no good")))


async def test_a_receiver_that_raises_cancels_its_own_call_alone(inbox, outbox):
    received = []
    with inbox.subscribe(int) as bad, inbox.subscribe(received.append) as good:
        call = asyncio.get_running_loop().create_future()
        await send_all(outbox, bad.route, ["not a number"])
        await good.follow(send_all(outbox, good.route, "a"))
        with pytest.raises(ValueError, match="not a number"):
            await bad.follow(call)
    assert received == ["a"]
    assert call.cancelled()


async def test_a_cancel_reaches_the_sender(inbox, outbox):
    cancels = []
    with (
        inbox.subscribe(lambda _: subscription.tell(Cancel(3, 7))) as subscription,
        outbox.open(subscription.route, print, cancels.append) as sender,
    ):
        sender.send("a")
        await eventually(lambda: cancels)
    assert cancels == [Cancel(3, 7)]


@pytest.mark.parametrize("when", ["unsubscribed", "closed before connecting", "closed later"])
async def test_a_sender_learns_that_nobody_listens(inbox, outbox, when):
    abandoned, received = asyncio.Event(), []
    with contextlib.ExitStack() as listening:
        route = listening.enter_context(inbox.subscribe(received.append)).route
        if when == "unsubscribed":
            listening.close()
        if when == "closed before connecting":
            inbox.close()
            await asyncio.sleep(0.05)
        with outbox.open(route, abandoned.set) as sender:
            sender.send("a")
            if when == "closed later":
                await eventually(lambda: received)
                inbox.close()
            await eventually(abandoned.is_set)


async def test_a_peer_without_the_key_injects_nothing(inbox, outbox):
    received, refused = [], asyncio.Event()
    with inbox.subscribe(received.append) as subscription, zmq.Context.instance().socket(zmq.DEALER) as plain:
        route = subscription.route
        plain.linger = 0
        plain.connect(route.endpoint)
        plain.send(msgspec.msgpack.encode([(route.subscription, 1, 0, "unencrypted")]))
        with outbox.open(msgspec.structs.replace(route, key=zmq.curve_keypair()[0]), refused.set) as stranger:
            stranger.send("wrong key")
            await eventually(refused.is_set)
        await subscription.follow(send_all(outbox, route, ["ours"]))
    assert received == ["ours"]


async def test_neither_rows_nor_the_key_can_be_read_on_the_wire(inbox, outbox):
    seen, received = bytearray(), []

    async def copy(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                seen.extend(data)
                writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*route.endpoint[len("tcp://") :].split(":"))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with inbox.subscribe(received.append) as subscription:
        route = subscription.route
        with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1")) as tap:
            tapped = msgspec.structs.replace(
                route, endpoint="tcp://{}:{}".format(*tap.sockets[0].getsockname())
            )
            await subscription.follow(send_all(outbox, tapped, ["a private answer"]))
    assert received == ["a private answer"]
    assert seen
    assert b"private" not in seen
    assert zmq.utils.z85.decode(route.key) not in seen
