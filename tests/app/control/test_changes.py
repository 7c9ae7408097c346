import pytest

from stopline.app.control.changes import find_changes, read_wanted, with_live_settings
from stopline.app.control.effects import LIVE, OPERATORS_OWN
from stopline.app.graph.settings import Settings
from stopline.deployments.messages.errors import StartupError
from tests.support.fleet_state import make_state


def plan(before, after):
    state = make_state(**before)
    changes = find_changes(state, read_wanted(state, after, is_operator=False))
    return [(each.action, each.model, each.settings) for each in changes]


def test_the_tables_name_settings():
    assert {*LIVE, *OPERATORS_OWN} <= Settings.model_fields.keys()


def test_scaling_targets_limits_and_stops_are_live():
    new = {"max_replicas": 3, "token_target_s": 0.02, "max_n": 2, "default_stop": "."}
    expected = {
        "max_replicas": (None, 3),
        "token_target_s": (None, 0.02),
        "max_n": (128, 2),
        "default_stop": ([], ["."]),
    }
    assert plan({"model": "m"}, {"model": "m", **new}) == [("live", "m", expected)]
    wanted = Settings.parse({"model": "m", **new})
    [model] = with_live_settings(make_state(model="m"), wanted, {"m": wanted}).models
    assert (model.settings.max_n, model.settings.engine) == (2, "pytorch"), "what was settled stays"


def test_each_model_has_its_own_change():
    models = ["a", {"model": "b", "dtype": "float16"}, {"model": "c", "max_n": 1}, "e"]
    assert plan({"models": ["a", "b", "c", "d"]}, {"models": models, "max_nesting": 9}) == [
        ("live", None, {"max_nesting": (64, 9)}),
        ("roll", "b", {"dtype": ("auto", "float16")}),
        ("live", "c", {"max_n": (128, 1)}),
        ("add", "e", {}),
        ("remove", "d", {}),
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"model": "m"}, {"models": ["m"]}),
        ({"model": "m"}, {"model": "m", "device": "cpu", "engine": "pytorch", "max_batch_size": 64}),
        ({"model": "m", "device": "cuda"}, {"model": "m", "device": "cuda", "max_batch_size": 256}),
        ({"model": "m", "placement": "colocated", "rank_python": "/bin/python"}, {"model": "m"}),
    ],
)
def test_another_way_to_say_the_same_changes_nothing(before, after):
    assert plan(before, after) == []


def test_prefill_groups_scale_in_place_once_a_model_has_them():
    def act(before, after):
        return plan({"model": "m", "prefill_replicas": before}, {"model": "m", "prefill_replicas": after})[0][
            0
        ]

    assert [act(1, 2), act(0, 1), act(1, 0)] == ["live", "roll", "roll"]


def test_a_file_that_names_no_model_does_not_bring_in_the_default_one():
    for before in ({"model": "m"}, {"models": ["a", "b"]}):
        with pytest.raises(StartupError, match="name no model"):
            plan(before, {"max_replicas": 4})
    assert [action for action, *_ in plan({}, {"max_replicas": 4})] == ["live"]


def test_the_order_of_the_models_counts():
    assert plan({"models": ["a", "b"]}, {"models": ["b", "a"]}) == [
        ("live", None, {"models": (["a", "b"], ["b", "a"])})
    ]


def test_a_default_that_depends_on_the_device_counts_as_its_value():
    before = {"model": "m", "device": "cuda"}
    assert plan(before, before | {"max_batch_size": 64}) == [("roll", "m", {"max_batch_size": (256, 64)})]


@pytest.mark.parametrize(
    ("after", "named"),
    [
        ({"placement": "colocated"}, "placement .* only a restart"),
        ({"api_keys_file": "keys.yaml"}, "api_keys_file .* only a restart"),
        ({"weights_root": "/"}, "weights_root .* only a restart"),
        ({"max_replica": 2}, "unknown setting"),
        ({"model": "other", "trust_remote_code": True}, "trust_remote_code"),
        ({"model": "m", "revision": "new", "trust_remote_code": True}, "trust_remote_code"),
        ({"model": "other", "tensorrt_args": {"trust_remote_code": True}}, "trust_remote_code"),
        ({"models": [{"model": "m", "rank_python": "/bin/other"}]}, "rank_python"),
        ({"models": [{"model": "m", "criteria": {"a": "b:C"}}]}, "criteria"),
        ({"models": [{"model": "m", "weights_root": "/"}]}, "weights_root"),
    ],
)
def test_what_cannot_change_or_would_run_new_code_is_refused_by_name(after, named):
    with pytest.raises(StartupError, match=named):
        plan({"model": "m", "trust_remote_code": True}, after)


def test_a_model_that_was_trusted_at_the_start_can_roll():
    before = {"model": "m", "trust_remote_code": True}
    assert plan(before, before | {"max_seq_len": 8}) == [("roll", "m", {"max_seq_len": (None, 8)})]
