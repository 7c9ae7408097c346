import asyncio
import contextlib
import ssl

import pytest
from msgspec.structs import replace

from stopline.deployments.channel import Peer, wire
from stopline.deployments.channel.tls import make_server_context
from stopline.deployments.messages.errors import ReplicaLostError, RequestError, ServingError
from stopline.deployments.messages.methods import Codec, Method
from tests.support.waiting import eventually

SPELL = Method("spell", Codec(str), Codec(int), row=Codec(str))
HOLD = Method("hold", row=Codec(str), feedback=Codec(str))
WATCH = Method("watch", row=Codec(str), is_subscription=True)


class Echo:
    def __init__(self):
        self.handlers = {SPELL: self.spell, HOLD: self.hold, WATCH: self.hold}
        self.num_held = 0
        self.released = asyncio.Event()

    async def spell(self, word, call):
        if word == "refuse":
            raise RequestError("no good", "word")
        if word == "crash":
            raise KeyError("a private word")
        for letter in word:
            call.send(letter)
        return len(word)

    async def hold(self, _, call):
        self.num_held += 1
        try:
            await asyncio.sleep(0)
            call.listen(call.send)
            await self.released.wait()
        finally:
            self.num_held -= 1


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
async def peer(stage, echo):
    await stage.add(echo.handlers)
    return await stage.pool.pick()


async def spell(peer, word):
    letters = []
    assert await peer.call(SPELL, word, letters.append) == len(letters)
    return "".join(letters)


async def test_rows_come_in_order_and_before_the_result(peer):
    word = "".join(map(str, range(5000)))
    assert await spell(peer, word) == word


async def test_calls_of_one_pass_share_a_frame_each_way(peer, monkeypatch):
    await spell(peer, "")
    frames, decode = [], wire._decode_frame
    monkeypatch.setattr(wire, "_decode_frame", lambda frame: frames.append(frame) or decode(frame))
    assert await asyncio.gather(spell(peer, "ab"), spell(peer, "c")) == ["ab", "c"]
    assert len(frames) == 2


@pytest.mark.parametrize(
    ("argument", "on_row", "error", "message"),
    [
        ("refuse", print, RequestError, "no good"),
        ("crash", print, ServingError, "^internal error; see the server's log$"),
        (7, print, ServingError, "internal error"),
        ("\ud800", print, UnicodeError, "surrogate"),
        ("x", int, ValueError, "invalid literal"),
    ],
)
async def test_what_goes_wrong_with_one_call_harms_no_other(peer, argument, on_row, error, message):
    beside = asyncio.create_task(spell(peer, "fine"))
    with pytest.raises(error, match=message):
        await peer.call(SPELL, argument, on_row)
    assert (await beside, peer.num_open) == ("fine", 0)


async def test_a_method_that_a_replica_lacks_may_be_tried_elsewhere(peer):
    with pytest.raises(ServingError, match="no method new") as caught:
        await peer.call(Method("new"))
    assert caught.value.failure.kind == "unavailable"


async def test_feedback_waits_for_its_handler_and_leaving_the_block_cancels_it(peer, echo):
    rows = []
    with peer.open(HOLD, None, rows.append) as call:
        call.tell("early")
        await eventually(lambda: rows)
        call.tell("late")
        await eventually(lambda: rows == ["early", "late"])
    await eventually(lambda: not echo.num_held)


async def test_each_end_learns_at_once_that_the_other_has_died(stage, peer, echo):
    holding = asyncio.create_task(peer.call(HOLD))
    await eventually(lambda: echo.num_held)
    stage.servers[0].close()
    with pytest.raises(ReplicaLostError, match="Echo replica died"):
        await holding
    await eventually(lambda: not (echo.num_held or stage.pool.peers or stage.servers[0].num_open))


async def test_a_replica_that_hangs_is_dropped_and_used_again_once_it_answers(stage, echo, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_S", 0.01)
    await stage.add(echo.handlers)
    holding = asyncio.create_task((await stage.pool.pick()).call(HOLD))
    await asyncio.sleep(0.15)
    assert not holding.done(), "a quiet call is no hang"
    [connection] = stage.servers[0]._connections
    connection._heartbeat.cancel()
    with pytest.raises(ReplicaLostError):
        await holding
    assert await spell(await stage.pool.pick(), "back") == "back"


async def test_a_draining_replica_finishes_its_calls_but_no_subscription(stage, peer, echo):
    with peer.open(WATCH):
        holding = asyncio.create_task(peer.call(HOLD))  # still on its way
        draining = asyncio.create_task(stage.servers[0].drain())
        await eventually(lambda: echo.num_held == 2 and not stage.pool.peers)
        assert (stage.servers[0].num_open, draining.done()) == (1, False)
        echo.released.set()
        await asyncio.gather(holding, draining)


async def test_neither_end_talks_to_a_stranger(stage, echo):
    address = await stage.add(echo.handlers)
    await (stranger := Peer("Echo", "")).connect(replace(address, secret=bytes(32)))
    with pytest.raises(ReplicaLostError):
        await stranger.call(HOLD)
    assert not echo.num_held
    with pytest.raises(ssl.SSLCertVerificationError):
        await Peer("Echo", "").connect(replace(address, certificate=make_server_context()[1]))


async def test_neither_a_call_nor_the_secret_can_be_read_on_the_wire(stage, echo):
    address, seen = await stage.add(echo.handlers), bytearray()

    async def copy(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                seen.extend(data)
                writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(address.host, address.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1")) as tap:
        await (peer := Peer("Echo", "")).connect(replace(address, port=tap.sockets[0].getsockname()[1]))
        assert await spell(peer, "a private prompt") == "a private prompt"
        peer.abort()
    assert seen
    assert b"private" not in seen
    assert address.secret not in seen
    assert repr(address.secret) not in repr(address)


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize(
    "error", [asyncio.CancelledError(), Panic(), RequestError("\ud800")], ids=["cancel", "panic", "text"]
)
async def test_a_call_ends_however_its_handler_does(stage, error, caplog):
    caplog.set_level("CRITICAL", "ray.serve")  # pytest's workers cannot report a log with a lone surrogate

    async def fail(*_):
        raise error

    await stage.add({HOLD: fail})
    with pytest.raises(ServingError):
        await asyncio.wait_for((await stage.pool.pick()).call(HOLD), 5)
