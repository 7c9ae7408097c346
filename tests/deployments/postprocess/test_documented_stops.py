import json
import re
from pathlib import Path

from tests.support.answers import outcome

PAGE = Path(__file__).parents[3] / "docs/reference/stops.md"


def test_the_table_of_examples():
    rows = re.findall(r"^\| `(\{.*\})` \| `(.*)` \| `(.*)` \| `(.*)` \| (\d+) \|$", PAGE.read_text(), re.M)
    assert len(rows) >= 10
    for row in rows:
        request, *expected = map(json.loads, row)
        actual = outcome(
            [" It", " is", " one", " branch", ".", "</s>"],
            prompt={"max_tokens": request.get("max_tokens", 100)},
            sampling={"min_tokens": request.get("min_tokens", 0)},
            stops={
                "strings": tuple(request.get("stop", ())),
                "include_match": request.get("include_stop_str_in_output", False),
            },
        )
        assert list(actual) == expected, request
