"""The order of a drain, against a Serve whose ingress replicas follow a script."""

from types import SimpleNamespace

import pytest

from stopline.app.graph import draining

FOR_LONG = 600


@pytest.fixture
def drain(monkeypatch):
    def run(*script):
        """Each step has the replicas' states, and what the next call answers. Returns the steps left over."""
        steps = list(script)

        def status():
            stages = {"Engine": None, "Ingress": SimpleNamespace(replica_states=steps[0][0])}
            return SimpleNamespace(applications={"default": SimpleNamespace(deployments=stages)})

        response = SimpleNamespace(result=lambda timeout_s: steps.pop(0)[1])
        handle = SimpleNamespace(stop_admitting=SimpleNamespace(remote=lambda: response))
        serve = SimpleNamespace(status=status, get_deployment_handle=lambda *_: handle)
        monkeypatch.setattr(draining, "serve", serve)
        monkeypatch.setattr(draining, "_PAUSE_S", 0)
        monkeypatch.setattr(draining, "_LAST_BYTES_S", 0)
        draining.drain()
        return len(steps)

    return run


def test_it_waits_for_a_replica_that_is_being_scaled_down(drain):
    both, one, empty = {"RUNNING": 1, "STOPPING": 1}, {"RUNNING": 1}, ("a", 0, FOR_LONG)
    assert drain((both, empty), (both, empty), (one, empty), (one, None)) == 1


def test_an_empty_replica_that_has_gone_does_not_stand_for_a_busy_one(drain):
    two, one = {"RUNNING": 2}, {"RUNNING": 1}
    steps = (two, ("a", 0, FOR_LONG)), (one, ("b", 1, FOR_LONG)), (one, ("b", 0, FOR_LONG))
    assert drain(*steps, (one, None)) == 1


def test_it_ends_at_the_applications_timeout(drain):
    assert drain(({"RUNNING": 1}, ("a", 1, 0)), ({"RUNNING": 1}, None)) == 1
