import pytest

from stopline.deployments.messages import ChatPrompt, PreparedPrompt
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError
from stopline.deployments.messages.notices import collecting, warn
from stopline.deployments.preprocess.chat.truncation import prepare_truncated

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


@pytest.mark.parametrize(
    ("roles", "kept"),
    [
        ("suau", [0, 1, 2, 3]),
        ("suatauau", [0, 5, 6, 7]),
        ("uasuauau", [2, 5, 6, 7]),
        ("suatatatt", [0, 1, 6, 7, 8]),
    ],
)
def test_whole_turns_go_and_then_whole_calls(roles, kept):
    """Each message takes one token of a context of six."""

    def prepare(prompt):
        warn(f"of {len(prompt.messages)}")
        if len(prompt.messages) >= 6:
            raise RequestError("too long", code=CONTEXT_OVERFLOW)
        return PreparedPrompt(token_ids=[each["content"] for each in prompt.messages], max_tokens=1)

    messages = [{"role": ROLES[role], "content": place} for place, role in enumerate(roles)]
    with collecting() as warnings:
        assert prepare_truncated(ChatPrompt(messages=messages), prepare, 1, 6).token_ids == kept
    assert [each for each in warnings if each.startswith("of")] == [f"of {len(kept)}"]
