import json
import logging

from stopline.deployments.observability import trail
from stopline.deployments.observability.json_log import keep_json_lines


def test_each_event_is_one_line_with_its_request(tmp_path, monkeypatch):
    trail.flush()
    monkeypatch.setattr(trail, "logger", logger := logging.Logger("replica"))
    keep_json_lines(logger, str(tmp_path), "Engine", "r1")
    trail.note("a", "accepted")
    trail.note("b", "refused")
    trail.flush()
    logger.warning("request %s: resuming, since\n%s", "c:1", "it died", exc_info=ValueError("why"))
    logger.handlers[0].close()
    events = [json.loads(line) for line in (tmp_path / "Engine_r1.jsonl").read_text().splitlines()]
    assert [(each["level"], each["request_id"], each["message"]) for each in events] == [
        ("INFO", "a", "accepted"),
        ("INFO", "b", "refused"),
        ("WARNING", "c:1", "resuming, since\nit died"),
    ]
    assert events[2]["exception"] == "ValueError: why" and events[0]["stage"] == "Engine"
