import collections

from stopline.deployments.fleet import affinity as module
from stopline.deployments.fleet.affinity import SPAN_TOKENS, Affinity

IDLE = {"a": 0, "b": 0, "c": 0}
SYSTEM = [7] * SPAN_TOKENS


def test_a_short_prompt_has_no_preference():
    assert Affinity().choose([1, 2, 3], IDLE, 64) is None


def test_routers_that_never_met_agree_and_spread_new_prefixes():
    prompts = [[number] * SPAN_TOKENS for number in range(300)]
    chosen = [Affinity().choose([*prompt, 1], IDLE, 64) for prompt in prompts]
    assert chosen == [Affinity().choose([*prompt, 2], dict(reversed(IDLE.items())), 64) for prompt in prompts]
    assert min(collections.Counter(chosen)[group] for group in IDLE) > 70


def test_the_longest_known_prefix_wins():
    affinity = Affinity()
    conversation = SYSTEM + [1] * SPAN_TOKENS
    affinity.remember(conversation, "a")
    affinity.remember(SYSTEM + [2] * SPAN_TOKENS, "b")
    assert affinity.choose(conversation + [3] * SPAN_TOKENS, IDLE, 64) == "a"
    assert affinity.choose(SYSTEM + [4] * SPAN_TOKENS, IDLE, 64) == "b"


def test_an_overloaded_or_vanished_group_is_passed_over():
    affinity = Affinity()
    affinity.remember(SYSTEM, "a")
    assert affinity.choose(SYSTEM, {"a": 12, "b": 10}, 64) == "a"
    assert affinity.choose(SYSTEM, {"a": 30, "b": 2}, 64) == "b"
    assert affinity.choose(SYSTEM, {"a": 8, "b": 7}, 8) == "b"
    assert affinity.choose(SYSTEM, {"a": 8, "b": 9}, 8) is None
    assert affinity.choose(SYSTEM, {"b": 0}, 64) == "b"


def test_the_oldest_history_is_forgotten(monkeypatch):
    monkeypatch.setattr(module, "MAX_SPANS", 2)
    affinity = Affinity()
    natural = affinity.choose(SYSTEM, IDLE, 64)
    other = next(group for group in IDLE if group != natural)
    affinity.remember(SYSTEM, other)
    assert affinity.choose(SYSTEM, IDLE, 64) == other
    affinity.remember([1] * 2 * SPAN_TOKENS, other)
    assert affinity.choose(SYSTEM, IDLE, 64) == natural


def test_a_prefix_leads_to_its_group_only_under_its_own_seed():
    affinity, prompt, loads = Affinity(), list(range(200)), dict.fromkeys("abcd", 0)
    for group in loads:
        affinity.remember(prompt, group, seed=group.encode())
    assert [affinity.choose(prompt, loads, 8, seed=group.encode()) for group in loads] == list(loads)
