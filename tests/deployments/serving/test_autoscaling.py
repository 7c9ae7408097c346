"""The policy between Serve's controller and the coordinator's scalers."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private.autoscaling_state import AutoscalingStateManager, DeploymentAutoscalingState
from ray.serve._private.common import DeploymentID
from ray.serve._private.config import DeploymentConfig, ReplicaConfig
from ray.serve._private.deployment_info import DeploymentInfo
from ray.serve.config import AutoscalingConfig

from stopline import scale_by_load
from stopline.app.graph import scaling
from stopline.app.graph.settings import Settings
from stopline.deployments.serving import autoscaling


def built(**settings):
    options = scaling.in_build(scaling.engine_options(Settings(**settings)), "abc")
    return AutoscalingConfig(**options["autoscaling_config"])


BUILT = built()
OWN = AutoscalingConfig(max_replicas=6, target_ongoing_requests=9, policy={"policy_function": scale_by_load})


class Controller:
    def __init__(self, monkeypatch):
        self.now, self.state, self.questions, self.is_away = 0.0, {}, [], False
        monkeypatch.setattr(autoscaling, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(ray, "get_actor", self.get_actor)

    def get_actor(self, name, namespace):
        assert name == "coordinator of default"
        if self.is_away:
            raise ValueError(name)
        return SimpleNamespace(scale=SimpleNamespace(remote=self.ask))

    def ask(self, *question):
        self.questions.append(question)
        self.answer = Future()
        return SimpleNamespace(future=lambda: self.answer)

    def loop(self, count, after_s=0.1, config=BUILT):
        self.now += after_s
        context = SimpleNamespace(
            app_name="default~1f",
            deployment_name="Engine",
            config=config,
            current_num_replicas=1,
            target_num_replicas=count,
            total_queued_requests=0,
            policy_state=self.state,
        )
        wanted, self.state = scale_by_load(context)
        return wanted


@pytest.fixture
def controller(monkeypatch):
    return Controller(monkeypatch)


def test_the_count_stands_until_the_scaler_answers(controller):
    assert [controller.loop(2), controller.loop(2)] == [2, 2]
    controller.answer.set_result(5)
    assert [controller.loop(2), controller.loop(2)] == [5, 5]
    assert controller.questions == [("Engine", "abc", (1, 2, 0))]


@pytest.mark.parametrize(("count", "after_s"), [(3, 0.1), (2, 60)])
def test_an_answer_to_an_older_question_is_not_followed(controller, count, after_s):
    controller.loop(2)
    controller.answer.set_result(0)
    assert controller.loop(count, after_s) == count


def test_the_count_stands_while_the_coordinator_is_away(controller):
    controller.loop(2)
    controller.is_away = True
    controller.answer.set_exception(ray.exceptions.RayActorError())
    assert [controller.loop(2), controller.loop(2, 1)] == [2, 2]
    controller.is_away = False
    controller.loop(2, 1)
    assert len(controller.questions) == 2


def test_a_configs_own_numbers_are_the_rules(controller):
    controller.loop(1, config=OWN)
    assert controller.questions[0][1] == (1, 6, 9, 0, 0)


def as_deployed(config):
    sent = DeploymentConfig(autoscaling_config=config).to_proto_bytes()
    return DeploymentInfo(DeploymentConfig.from_proto_bytes(sent), ReplicaConfig.create(lambda: None), 0, "")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (built(max_replicas=20), 16),
        (built(min_replicas=0, max_replicas=20), 16),
        (built(max_replicas=4), 4),
        (built(min_replicas=18), 18),
        (AutoscalingConfig(initial_replicas=3, max_replicas=20), 3),
    ],
)
def test_a_redeploy_keeps_the_count_within_the_new_range(controller, config, expected):
    manager, engine = AutoscalingStateManager(), DeploymentID("Engine", "default")
    assert manager.register_deployment(engine, as_deployed(built(min_replicas=2, max_replicas=20)), -1) == 2
    assert manager.get_decision_num_replicas("default", {engine: 16}) == {engine: 16}
    assert manager.register_deployment(engine, as_deployed(config), 16) == expected
    manager.deregister_application("default")  # as `serve deploy` does first
    assert manager.register_deployment(engine, as_deployed(config), 16) == expected


def test_a_config_may_name_the_policy(controller):
    named = AutoscalingConfig(max_replicas=6, policy={"policy_function": "stopline.scale_by_load"})
    serves_own = DeploymentAutoscalingState(DeploymentID("Engine", "default"))
    serves_own.register(as_deployed(named), -1)
    serves_own.get_decision_num_replicas(1)
    controller.answer.set_result(5)
    assert serves_own.get_decision_num_replicas(1) == 5
    assert controller.questions == [("Engine", (1, 6, 2, 0, 0), (0, 1, 0))]
