import logging
import re

from stopline.deployments.observability import trail
from tests.support.waiting import wait_for


def test_lines_come_unasked_in_order_and_in_one_record(caplog, monkeypatch):
    monkeypatch.setattr(trail, "logger", logging.getLogger("trail"))
    monkeypatch.setattr(trail, "_notes", [])
    with caplog.at_level(logging.INFO, "trail"):
        trail.note("a", "accepted")
        trail.note("b", "100%s")
        wait_for(lambda: "request b" in caplog.text, 5)
    [message] = [each for each in caplog.messages if "request" in each]
    assert re.fullmatch(r"[\d:]{8},\d{3} request a: accepted\n[\d:]{8},\d{3} request b: 100%s", message)
