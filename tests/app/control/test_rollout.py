import random

import pytest

from stopline.app.control import applying, rollout
from stopline.app.control.changes import find_changes, read_wanted
from stopline.app.control.state import name_of
from stopline.deployments.messages.control import Weights
from stopline.deployments.messages.errors import StartupError
from tests.support.fleet_state import FakeCluster, check, make_state

SEEDS = range(4)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(rollout, "POLL_S", 0)


async def apply(cluster, **args):
    wanted = read_wanted(cluster.state, args, is_operator=False)
    changes = find_changes(cluster.state, wanted)
    checked = await applying.check_changes(changes, check)
    await applying.apply(rollout.Rollout(cluster, cluster.state, lambda step: None), wanted, changes, checked)


def serving(cluster):
    """Once nothing is half done."""
    assert not cluster.state.unlisted
    assert all(
        (each.held_at, each.share, each.successor) == (None, 1, None)
        for each in cluster.state.revisions.values()
    )
    return {key: groups.count("ready") for key, groups in cluster.groups.items() if "ready" in groups}


def fewest_in_use(cluster):
    return min(sum(ready for ready, share in moment.values() if share) for moment in cluster.history)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("size", "spare"), [(1, 1), (3, 1), (3, 5), (1, 0), (4, 0)])
async def test_a_roll_loses_no_capacity_with_spare_room_and_one_group_without(size, spare, seed):
    args = {"model": "m", "min_replicas": size}
    cluster = FakeCluster(make_state(**args), size + spare, random.Random(seed))
    await apply(cluster, **args, max_batch_size=8)
    [model] = cluster.state.models
    assert serving(cluster) == {model.id: size} and model.settings.max_batch_size == 8
    assert fewest_in_use(cluster) == size - (not spare)
    assert all(ready or not share for moment in cluster.history for ready, share in moment.values())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("size", "spare", "failing"), [(1, 1, 1), (1, 0, 1), (3, 0, 1), (3, 0, 3), (3, 1, 2)]
)
async def test_when_a_new_group_cannot_start_all_is_as_it_was(size, spare, failing, seed):
    rolled, other = {"model": "m", "min_replicas": size}, {"model": "z", "min_replicas": 0}
    before = make_state(models=[rolled, other])
    cluster = FakeCluster(
        before, size + spare, random.Random(seed), lambda r, n: r.id != "m" and n == failing
    )
    with pytest.raises(StartupError, match="m: out of memory"):
        await apply(cluster, models=[rolled | {"max_batch_size": 8}, other], max_n=2)
    assert serving(cluster) == {"m": size}
    assert cluster.state.settings == before.settings
    assert [each.settings.max_n for each in cluster.state.models] == [128, 128]
    assert fewest_in_use(cluster) >= size - (not spare)


@pytest.mark.parametrize(
    ("change", "hands_over"),
    [({"max_batch_size": 8}, True), ({"dtype": "float32"}, False), ({"lora_root": "/adapters"}, False)],
    ids=str,
)
async def test_old_groups_leave_before_their_answers_end_only_if_new_ones_would_continue_them(
    change, hands_over
):
    cluster, open_when_gone = FakeCluster(make_state(model="m"), 2, random.Random(0)), []
    publish = cluster.publish

    async def watch(state):
        if (old := state.revisions.get("m")) and old.held_at == 0:
            open_when_gone.append(cluster.open["m"])
        await publish(state)

    cluster.publish = watch
    await apply(cluster, model="m", **change)
    assert bool(open_when_gone[0]) == hands_over


@pytest.mark.parametrize("seed", SEEDS)
async def test_wider_groups_take_the_room_of_several(seed):
    cluster = FakeCluster(make_state(model="m", min_replicas=4), 4, random.Random(seed))
    await apply(cluster, model="m", min_replicas=2, tensor_parallel_size=2)
    assert list(serving(cluster).values()) == [2] and fewest_in_use(cluster) >= 1


@pytest.mark.parametrize("spare", [0, 1])
async def test_one_model_takes_anothers_place_and_a_third_is_not_touched(spare):
    cluster = FakeCluster(make_state(models=["a", "b"]), 2 + spare, random.Random(0))
    await apply(cluster, models=["c", "a"])
    assert list(map(name_of, cluster.state.models)) == ["c", "a"]
    assert serving(cluster) == {"a": 1, cluster.state.models[0].id: 1}
    assert all(moment["a"] == (1, 1) for moment in cluster.history)


async def test_a_model_that_gave_its_room_to_one_that_fails_comes_back():
    cluster = FakeCluster(make_state(model="a"), 1, random.Random(0), lambda each, _: each.id != "a")
    with pytest.raises(StartupError, match="out of memory"):
        await apply(cluster, model="b")
    assert serving(cluster) == {"a": 1}


async def test_a_model_for_which_there_is_no_room_takes_none_from_another():
    cluster = FakeCluster(make_state(models=["a"]), 1, random.Random(0))
    with pytest.raises(StartupError, match="b: the cluster has no room"):
        await apply(cluster, models=["a", "b"])
    assert serving(cluster) == {"a": 1} and fewest_in_use(cluster) == 1


async def test_a_model_at_zero_is_not_replaced_by_one_that_cannot_start():
    cluster = FakeCluster(make_state(model="m", min_replicas=0), 1, random.Random(0), lambda *_: True)
    with pytest.raises(StartupError, match="out of memory"):
        await apply(cluster, model="m", min_replicas=0, max_batch_size=8)
    assert cluster.state.models[0].id == "m"


async def test_a_model_that_cannot_be_read_changes_nothing():
    cluster = FakeCluster(before := make_state(models=["a"]), 9, random.Random(0))
    with pytest.raises(StartupError, match="missing: no such model"):
        await apply(cluster, models=["a", "b", "missing"], max_replicas=3)
    assert cluster.state is before


async def test_an_unloaded_model_stays_listed_for_load():
    cluster = FakeCluster(make_state(models=["a", "b"]), 2, random.Random(0))
    changing = rollout.Rollout(cluster, cluster.state, lambda step: None)
    await applying.unload(changing, "a")
    assert serving(cluster) == {"b": 1} and cluster.state.models[0].reason == "unloaded"
    for _ in range(2):
        await applying.load(changing, "a", check)
    assert serving(cluster) == {"b": 1, cluster.state.models[0].id: 1} and len(cluster.groups) == 3


@pytest.mark.parametrize(
    ("change", "version"),
    [({"max_batch_size": 8}, "7"), ({"dtype": "float16"}, "7"), ({"model": "other"}, "default")],
)
async def test_trained_weights_outlast_a_roll_unless_it_names_another_checkpoint(change, version):
    args = {"model": "m", "served_model_names": "chat", "weights_root": "/run"}
    cluster = FakeCluster(make_state(**args), 2, random.Random(0))
    await cluster.desire(cluster.state.models[0], weights=Weights("7", "fp_7", "/run/7"))
    await apply(cluster, **args | change)
    weights = (await cluster.read_desired(cluster.state.models[0])).weights
    assert weights.version == version
    assert (weights.fingerprint == "fp_7") == ("max_batch_size" in change), "it follows the answers"


@pytest.mark.parametrize("stop", [{"is_paused": True}, {"asleep": frozenset({"weights"})}])
async def test_a_stopped_model_takes_live_settings_but_does_not_roll(stop):
    cluster = FakeCluster(make_state(model="m"), 2, random.Random(0))
    await cluster.desire(cluster.state.models[0], **stop)
    await apply(cluster, model="m", max_n=2)
    with pytest.raises(StartupError, match="m is paused or asleep"):
        await apply(cluster, model="m", max_batch_size=8)
    assert serving(cluster) == {"m": 1} and cluster.state.models[0].settings.max_n == 2
