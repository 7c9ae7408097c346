"""However a caller leaves, its place in the engine is freed."""

import asyncio
import contextlib
import json
import socket

import pytest

from tests.support.waiting import wait_for

# Millions of tokens: far more than a test lasts.
HOG = {"prompt": ["6"] * 8, "n": 128, "temperature": 0}


def engine_is_free(server):
    return not any(server.total(f"stopline_{state}_sequences") for state in ("running", "waiting"))


@contextlib.asynccontextmanager
async def over_http(server, stream):
    body = json.dumps({**HOG, "stream": stream}).encode()
    with socket.create_connection(("127.0.0.1", server.http_port)) as connection:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        yield


@contextlib.asynccontextmanager
async def by_handle(server, stream):
    method = server.handle.options(stream=True).stream if stream else server.handle.generate
    response = method.remote(HOG)
    try:
        if stream:
            await anext(response)
        yield
    finally:
        response.cancel()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("calling", [over_http, by_handle])
async def test_a_caller_that_leaves_frees_the_engine(server, calling, stream):
    # In high-throughput mode a handle runs on its caller's event loop, which must stay free.
    async with calling(server, stream):
        await asyncio.to_thread(wait_for, lambda: not engine_is_free(server), 30, "the engine to fill")
    await asyncio.to_thread(wait_for, lambda: engine_is_free(server), 30, "the engine to be freed")
