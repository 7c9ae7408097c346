"""`/reset_prefix_cache` reaches every group, or says that it has not."""

from types import SimpleNamespace

import pytest

from stopline.app.api.http.errors import HttpError
from stopline.app.ingress import prefix_cache
from stopline.deployments.serving import replica_counts


class OldHandle:
    """As in Ray 2.55: it has no `broadcast`, and any name gives a handle for a method of that name."""

    deployment_name = "Engine"

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        async def remote():
            self.calls.append(name)

        return SimpleNamespace(remote=remote)


async def reset(monkeypatch, engine, num_groups):
    """With `num_groups` of None, the controller is away."""

    def status():
        if num_groups is None:
            raise replica_counts.RayServeException("away")
        stages = {"Engine": SimpleNamespace(replica_states={"RUNNING": num_groups})}
        return SimpleNamespace(applications={"app": SimpleNamespace(status="RUNNING", deployments=stages)})

    serve = SimpleNamespace(status=status, get_replica_context=lambda: SimpleNamespace(app_name="app"))
    monkeypatch.setattr(replica_counts, "serve", serve)
    [route] = prefix_cache.routes([engine], replica_counts.ReplicaCounts())
    return await route.endpoint(None)


@pytest.mark.parametrize("num_groups", [0, 1])
async def test_an_old_ray_resets_a_sole_group_and_wakes_none(monkeypatch, num_groups):
    engine = OldHandle()
    assert (await reset(monkeypatch, engine, num_groups)).status_code == 200
    assert engine.calls == ["reset_prefix_cache"] * num_groups


@pytest.mark.parametrize(("num_groups", "status"), [(2, 501), (None, 503)])
async def test_a_reset_that_may_miss_a_group_is_an_error(monkeypatch, num_groups, status):
    with pytest.raises(HttpError) as refusal:
        await reset(monkeypatch, OldHandle(), num_groups)
    assert refusal.value.status == status
