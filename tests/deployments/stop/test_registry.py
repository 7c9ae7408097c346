from pathlib import Path

import pytest

from stopline.deployments.messages.config import StopConfig
from stopline.deployments.messages.errors import RequestError, ServingError, StartupError
from stopline.deployments.stop.registry import check_config
from tests.support.answers import Script, outcome

DOCS = Path(__file__).parents[3] / "docs"
WORDS = [" one", " tw", "o three", " four"]
FAULTY = """
import numpy
from stopline.deployments.stop import Criterion, Stop

WRONG_STOPS = {
    "overreach": Stop(match_length=50),
    "nonsense": True,
    "boolean": Stop(stop_reason=True),
    "fraction": Stop(overshoot=0.5),
    "numpy": Stop(stop_reason=numpy.int64(3)),
    "huge": Stop(stop_reason=2**64),
    "surrogate": Stop(stop_reason=chr(0xD800)),
    "finish": Stop(finish_reason="done"),
}

class Faulty(Criterion):
    def __init__(self, faults: tuple[str, ...]):
        self.faults = faults
        if "refuses" in faults:
            raise ValueError("not today")
        if "start" in faults:
            raise KeyError("secret")

    def feed(self, piece):
        if "feed" in self.faults:
            raise KeyError("secret")
        return WRONG_STOPS[self.faults[0]] if self.faults else None
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "faulty_criterion.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(DOCS / "examples")
    return StopConfig(criteria={"word_limit": "word_limit:WordLimit", "faulty": "faulty_criterion:Faulty"})


def choose(**choice):
    return {"criteria": (choice,)}


def test_the_documented_example(config):
    stops = choose(type="word_limit", words=2)
    assert outcome(WORDS, config=config, stops=stops) == (" one two", "length", "word_limit", 3)
    assert (DOCS / "examples/word_limit.py").read_text() in (DOCS / "reference/stops.md").read_text()


@pytest.mark.usefixtures("config")
def test_an_entry_point_registers_a_criterion(tmp_path):
    package = tmp_path / "my_criteria-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: my-criteria\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[stopline.criteria]\nbrief = word_limit:WordLimit\n")
    assert outcome(WORDS, stops=choose(type="brief", words=1)) == (" one", "length", "brief", 2)


@pytest.mark.parametrize(
    ("choice", "says"),
    [
        ({}, "must be one of deadline, faulty, json, repetition, word_limit"),
        ({"type": "word_limit:WordLimit"}, "must be one of"),
        ({"type": ["json"]}, "must be one of"),
        ({"type": "json", "depth": 1}, "json.depth"),
        ({"type": "deadline"}, "deadline.seconds: Field required"),
        *(({"type": "deadline", "seconds": each}, "seconds") for each in (0, "1", True, float("inf"))),
        ({"type": "repetition", "repeats": 1}, "repetition.repeats"),
        ({"type": "word_limit", "words": -1}, "word_limit.words"),
        ({"type": "faulty", "faults": ["refuses"]}, "faulty: not today"),
    ],
)
def test_bad_arguments_are_refused_by_name(config, choice, says):
    with pytest.raises(RequestError, match=says) as refusal:
        outcome(WORDS, config=config, stops=choose(**choice))
    assert refusal.value.failure.field == "stop_criteria"


@pytest.mark.parametrize(
    "fault",
    ["start", "feed", "overreach", "nonsense", "boolean", "fraction", "numpy", "huge", "surrogate", "finish"],
)
def test_a_faulty_criterion_fails_only_its_request(config, fault, caplog):
    script = Script(WORDS, config=config)
    with pytest.raises(ServingError, match="'faulty' failed") as failure:
        script.answer(script.job(stops=choose(type="faulty", faults=[fault])))
    assert failure.value.failure.kind == "internal"
    assert "secret" not in str(failure.value)
    assert caplog.records[-1].exc_info
    assert script.answer(script.job(stops=choose(type="faulty", faults=[]))).text == "".join(WORDS)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"criteria": {"mine": "no_such_module:Mine"}}, "'mine' from no_such_module:Mine: No module"),
        ({"criteria": {"mine": "json:JSONDecoder"}}, "not a subclass"),
        ({"criteria": {"json": "word_limit:WordLimit"}}, "built in"),
        ({"default_stop_regex": "a*"}, "empty string"),
        ({"default_stop_criteria": [{"type": "deadline"}]}, "seconds"),
    ],
)
def test_a_wrong_setting_stops_the_server_from_starting(settings, says):
    with pytest.raises(StartupError, match=says):
        check_config(StopConfig(**settings))


def test_arguments_may_be_whole_floats_and_nulls():
    stops = choose(type="repetition", repeats=3.0, max_block=None)
    assert outcome(["ha"] * 9, stops=stops) == ("hahaha", "length", "repetition", 3)
