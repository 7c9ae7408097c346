import codecs
import gzip
import itertools
import json
import random
import tempfile
import tracemalloc
from contextlib import closing, contextmanager

import pytest

from stopline.app.batch.index import BatchFileError, LineIndex
from stopline.app.batch.lines import ENDPOINTS
from tests.support.batches import line, numbered


@contextmanager
def indexed(data, max_line_bytes=2**20, max_lines=None):
    with tempfile.TemporaryFile() as file, closing(LineIndex(file, ENDPOINTS, max_line_bytes)) as index:
        file.write(data)
        index.scan(max_lines)
        yield index


def read(data, **limits):
    with indexed(data, **limits) as index:
        return list(itertools.chain.from_iterable(iter(index.take, [])))


@pytest.mark.parametrize(
    "save",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"  \n \t\n\r\n"),
        lambda data: data.replace(b"\n", b"\n" + codecs.BOM_UTF8),
        bytes.rstrip,
    ],
)
def test_a_file_as_editors_save_it_has_the_same_requests(save):
    def summary(data):
        return [(each.custom_id, each.digest, each.body, each.fault) for each in read(data)]

    assert summary(save(numbered(3))) == summary(numbered(3))


@pytest.mark.parametrize(
    ("text", "custom_id", "words"),
    [
        (b'{"custom_id": "x", "url"\n', None, "one JSON object on a line"),
        (b"[1]\n", None, "Expected `object`"),
        (b'{"custom_id": "x", "body": {"a": ' + b"[" * 100_000 + b"\n", None, "one JSON object"),
        (b'{"custom_id": "\xe9"}\n', None, "UTF-8"),
        (line(7), None, "custom_id"),
        (b'{"custom_id": "x", "url": "/v1/completions"}\n', "x", "`body`"),
        (line("x")[:-2] + b', "max_tokens": 3}\n', "x", "`max_tokens`"),
        (line("x").replace(b"POST", b"GET"), "x", "'GET'"),
        (line("x", "/reset_prefix_cache"), "x", "must be /v1/chat/completions or"),
        (line("x", prompt="Hi", stream=True), "x", "stream is not supported"),
        (line("x", input="Hi", conversation="conv_1"), "x", "conversation is not supported"),
        (line("0"), None, "'0' is already that of line 1"),
        (line("x", prompt="a" * 2**22), None, "max_body_size"),
    ],
    ids=itertools.count(),
)
def test_a_bad_line_has_its_number_and_harms_no_other(text, custom_id, words):
    bad, *good = read(line("0") + b"\n" + text + line("1"))
    assert (bad.number, bad.custom_id) == (3, custom_id)
    assert words in bad.fault.message
    assert [(each.number, each.custom_id, each.fault) for each in good] == [(1, "0", None), (4, "1", None)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n \n", "has no requests"),
        (numbered(4), "more than 3 requests"),
        (numbered(1).decode().encode("utf-16"), "UTF-16"),
        (gzip.compress(numbered(1), mtime=0), "gzip"),
    ],
    ids=itertools.count(),
)
def test_a_file_that_cannot_be_run_is_told_why(data, words):
    with pytest.raises(BatchFileError, match=words):
        read(data, max_lines=3)


def test_a_line_is_sent_as_flex_and_otherwise_as_it_was_written():
    [only] = read(line("a", prompt="é\u2028", seed=2**64 - 1, service_tier="priority"))
    assert json.loads(only.body) == {"prompt": "é\u2028", "seed": 2**64 - 1, "service_tier": "flex"}


def test_lines_that_share_a_prefix_are_neighbours():
    chats = [
        [
            {"role": "system", "content": f"Rule {rule}. " * 30},
            {"role": "user", "content": text + f"Why {n}?"},
        ]
        for rule in range(3)
        for text in (f"Text {number}. " * 80 for number in range(4))
        for n in range(10)
    ]
    texts = [line(f"{n // 10} {n}", ENDPOINTS[0], seed=n, messages=chat) for n, chat in enumerate(chats)]
    random.Random(0).shuffle(texts)
    groups = [int(each.custom_id.split()[0]) for each in read(b"".join(texts))]
    assert len(list(itertools.groupby(groups))) == 12
    assert len(list(itertools.groupby(group // 4 for group in groups))) == 3


def test_memory_does_not_grow_with_the_file():
    data = b"".join(line(str(number), prompt=f"{number} " * 4000) for number in range(1000))
    tracemalloc.start()
    try:
        with indexed(data) as index:
            assert sum(map(len, iter(index.take, []))) == 1000
        assert tracemalloc.get_traced_memory()[1] < len(data) / 5
    finally:
        tracemalloc.stop()


def test_a_file_that_changes_under_the_run_stops_it(tmp_path):
    (path := tmp_path / "in").write_bytes(numbered(2))
    with path.open("rb") as file, closing(LineIndex(file, ENDPOINTS, 1000)) as index:
        index.scan()
        path.write_bytes(numbered(2).replace(b'"1"', b'"0"'))
        with pytest.raises(BatchFileError, match="changed at line 2"):
            index.take()
