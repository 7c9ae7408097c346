import gzip
import json
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopline.app.api.http.body import MAX_PARTS, parse_json
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError
from tests.support.api import ScriptedService, serving

CLEAN = '{\n"prompt": "café",\n"max_tokens": 20\n}'.encode()


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (CLEAN, {}),
        (CLEAN, {"Content-Type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + CLEAN, {}),
        (CLEAN.replace(b"\n", b"\r\n") + b"\r\n", {}),
        (CLEAN.replace(b"20", b"20.0"), {}),
        (CLEAN.replace(b"20", b'2e1, "stop": null, "n": null, "stream": null, "logit_bias": null'), {}),
        (gzip.compress(CLEAN, mtime=0), {"Content-Encoding": "gzip"}),
        (zlib.compress(CLEAN), {"Content-Encoding": "Deflate"}),
    ],
    ids=["no type", "form type", "BOM", "CRLF", "20.0", "nulls", "gzip", "deflate"],
)
async def test_bodies_as_people_send_them_mean_the_same(scripted, content, headers):
    reply = await scripted.http.post("/v1/completions", content=content, headers=headers)
    assert reply.status_code == 200
    (request,) = scripted.service.requests
    assert (request.prompts[0].text, repr(request.max_tokens), request.n) == ("café", "20", 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "a", "\\udc00": 1}', "lone surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": -Infinity}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "out of range"),
        (b'{"prompt": "a", "max_tokens": 1e300}', "max_tokens"),
        (b'{"prompt": "a", "guided_json": {"const": 18446744073709551616}}', "64 bits"),
        pytest.param(b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "out of range", id="5000 digits"),
        pytest.param(b'{"prompt":' + b"[" * 100_000, "max_nesting", id="deep"),
        pytest.param(b'{"prompt":[' + b"[]," * MAX_PARTS + b"[]]}", "arrays and objects", id="wide"),
        pytest.param(b'{"prompt":[' + b'"",' * MAX_PARTS + b'""]}', "strings", id="many strings"),
    ],
)
async def test_a_body_that_cannot_be_used_gets_a_400_with_the_cause(scripted, content, cause):
    reply = await scripted.http.post("/v1/completions", content=content)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "encoding", "status"),
    [(CLEAN, "gzip", 400), (gzip.compress(CLEAN, mtime=0)[:-4], "gzip", 400), (CLEAN, "br", 415)],
    ids=["not gzip", "cut short", "brotli"],
)
async def test_a_wrong_encoding_is_named(scripted, content, encoding, status):
    reply = await scripted.http.post(
        "/v1/completions", content=content, headers={"Content-Encoding": encoding}
    )
    assert reply.status_code == status
    assert encoding in reply.json()["error"]["message"]


async def test_size_is_limited_when_declared_chunked_or_compressed():
    async def chunked():
        yield b" " * 1000
        yield CLEAN

    bomb = gzip.compress(bytes(2**19))
    async with serving(ScriptedService(max_body_size=1024)) as api:
        at_limit = await api.http.post("/v1/completions", content=CLEAN.ljust(1024))
        too_large = [
            await api.http.post("/v1/completions", content=CLEAN.ljust(1025)),
            await api.http.post("/v1/completions", content=chunked()),
            await api.http.post("/v1/completions", content=bomb, headers={"Content-Encoding": "gzip"}),
        ]
    assert len(bomb) < 1024
    assert at_limit.status_code == 200
    assert [reply.status_code for reply in too_large] == [413] * 3
    assert all("max_body_size" in reply.text for reply in too_large)


async def test_a_compressed_body_is_not_expanded_past_the_limit():
    bomb = gzip.compress(bytes(64 * 2**20), compresslevel=1)
    async with serving(ScriptedService(max_body_size="1MiB")) as api:
        tracemalloc.start()
        reply = await api.http.post("/v1/completions", content=bomb, headers={"Content-Encoding": "gzip"})
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert reply.status_code == 413
    assert peak < 16 * 2**20


@given(depth=st.integers(5, 11), texts=st.lists(st.text('[]{}"\\a'), min_size=1))
def test_nesting_counts_only_brackets_outside_strings(depth, texts):
    value = texts
    for _ in range(depth - 1):
        value = {texts[0]: value}
    data = json.dumps(value).encode()
    if depth <= 8:
        assert parse_json(data, Limits(max_nesting=8)) == value
    else:
        with pytest.raises(RequestError, match="max_nesting"):
            parse_json(data, Limits(max_nesting=8))
