import gzip
import json

import pytest

from stopline.deployments.fleet.traces.reading import read_trace
from stopline.deployments.fleet.traces.trace import TracedRequest
from stopline.deployments.messages.errors import StartupError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:59.5000000,4808,10\n2023-11-17 00:00:01.0000000,3180,8\n"


def line(timestamp=0, input_length=1100, output_length=5, **more):
    fields = {"timestamp": timestamp, "input_length": input_length, "output_length": output_length}
    return json.dumps(fields | more) + "\n"


MOONCAKE = line(1000, hash_ids=[7, 8, 9]) + line(3500, 1024, hash_ids=[7, 10])


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, **options)

    return read


def test_mooncakes_lines_keep_their_full_blocks(read):
    assert read(MOONCAKE) == ([TracedRequest(0, 1100, 5, (0, 1)), TracedRequest(2.5, 1024, 5, (0, 2))], 512)
    assert read(MOONCAKE).at_speed(5).duration_s == 0.5


def test_azures_rows_have_no_prefixes(read):
    assert read(AZURE) == ([TracedRequest(0, 4808, 10), TracedRequest(1.5, 3180, 8)], None)
    assert read(AZURE.replace(",", ";").lower()) == read("sep=,\nCode, 2023\n" + AZURE) == read(AZURE)


@pytest.mark.parametrize("clean", [MOONCAKE, AZURE])
def test_a_file_reads_the_same_however_it_was_saved(read, clean):
    untidy = "\ufeff\r\n" + clean.replace("\n", " \r\n\r\n")
    assert read(untidy) == read(gzip.compress(clean.encode(), mtime=0)) == read(clean.rstrip()) == read(clean)


def test_an_equal_block_after_unequal_ones_is_no_shared_prefix(read):
    first, second = read(line(hash_ids=[1, 3, 4]) + line(hash_ids=[2, 3, 4])).arrivals
    assert not set(first.prefix_ids) & set(second.prefix_ids)


def test_the_block_size_is_the_one_that_the_lengths_fit(read):
    assert read(line(input_length=130, hash_ids=[1, 2, 3])).block_size == 64


def test_our_own_lines_are_sorted_and_chosen_by_model(read):
    own = {"stopline_trace": 1, "block_size": 64, "hash_ids": [1]}
    text = line(9000, 70, model="a", **own) + line(model="b", **own) + line(8000, 80, model="a", **own)
    assert read(text, model="a") == ([TracedRequest(0, 80, 5, (0,)), TracedRequest(1, 70, 5, (0,))], 64)
    with pytest.raises(StartupError, match="choose one with --model"):
        read(text)


def test_a_limit_leaves_the_rest_unread(read):
    assert len(read(MOONCAKE + "{nonsense", limit=2).arrivals) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MOONCAKE + "\n" + '{"timestamp": 4', "line 4: .*truncated"),
        (MOONCAKE + '{"timestamp": 4}', "line 3: .*input_length"),
        (MOONCAKE + line(input_length=-1), "line 3: .*input_length"),
        (MOONCAKE + line(output_length=10**12), "line 3: .*output_length"),
        (MOONCAKE + line(1e18), "line 3: .*year"),
        (MOONCAKE + line("nan"), "line 3: .*year"),
        (MOONCAKE + line(input_length=5, hash_ids=[1, 2, 3]), "line 3: 5 tokens cannot fill"),
        (line(stopline_trace=2), "line 1: .*version 2"),
        (AZURE + "yesterday,1,1", "line 4: TIMESTAMP is 'yesterday': write it as 2023-"),
        (AZURE + "2023-11-17 00:00:02,1", "line 4: GeneratedTokens"),
        (AZURE + "2023-11-17 00:00:02,4,808,10", "line 4: it has 4 cells"),
        ("when,in,out\n", "line 1: it is neither"),
        (AZURE.encode("utf-16"), "line 1: .*UTF-8"),
        (gzip.compress(MOONCAKE.encode(), mtime=0)[:-12], "cannot read"),
        (HEADER, "holds no requests"),
        ("", "holds no requests"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, content, message):
    with pytest.raises(StartupError, match=message):
        read(content)
