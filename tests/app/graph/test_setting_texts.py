"""Text that begins with a bracket is not always JSON."""

import pytest

from stopline.app.graph.settings import Settings
from stopline.deployments.messages.errors import StartupError


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("default_stop_regex", each) for each in ('["”]', '["]', "[\"'].*['\"]", r'["”]\s*$', "[]a]")),
        ("default_stop", '["x'),
        ("default_stop", "[] or not"),
        ("image_hosts", "[::1]:8080"),
    ],
)
def test_one_text_stays_one(name, text):
    assert getattr(Settings.parse({name: text}), name) == (text,)


def test_a_list_of_patterns_is_json():
    assert Settings.parse({"default_stop_regex": '["[.!?]"]'}).default_stop_regex == ("[.!?]",)
    assert Settings.parse({"default_stop_regex": '["a]", "b"]'}).default_stop_regex == ("a]", "b")


@pytest.mark.parametrize("text", [r'["\d+"]', "['a', 'b']", '["a", "b"'])
def test_a_list_with_a_slip_is_not_taken_for_a_class(text):
    with pytest.raises(StartupError, match="looks like a list"):
        Settings.parse({"default_stop_regex": text})
