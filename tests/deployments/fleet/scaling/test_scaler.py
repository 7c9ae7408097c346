import random

from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.scaler import DeploymentSize, Scaler
from stopline.deployments.fleet.scaling.scalers import Scalers
from stopline.deployments.fleet.scaling.work import WorkSample, merge_samples

RULES = ScalingRules(1, 50, None, upscale_delay_s=10, downscale_delay_s=300)


def work(groups, missed=0, most_open=200):
    """A second of requests that would keep so many groups busy."""
    count = 10 * groups
    times = {"prefill_s": groups / 2, "streams_s": groups, "places_s": 0.9 * groups}
    times |= {"slack_s": 2 * count, "answers_s": 4 * count}
    return WorkSample(1, most_open, most_open, arrived=count, begun=count, missed=missed, **times)


class Deployment:
    """Its groups take 90 s to start."""

    def __init__(self, count=1, **rules):
        self.scaler, self.now, self.ready_at = Scaler(RULES._replace(**rules)), 0, [0] * count
        self.counts = [count]

    @property
    def ready(self):
        return sum(at <= self.now for at in self.ready_at)

    def run(self, seconds, sample=lambda: None, **options):
        for _ in range(seconds):
            self.now += 1
            if (each := sample()) is not None:
                self.scaler.hear("all", each)
            counts = DeploymentSize(self.ready, len(self.ready_at), options.get("queued", 0))
            count = self.scaler.decide(counts, self.now, options.get("max_useful", 1000))
            self.ready_at = (self.ready_at + [self.now + 90] * count)[:count]
            self.counts += [count] * (count != self.counts[-1])
        return self.counts[-1]


def test_groups_that_are_starting_are_not_ordered_again():
    deployment = Deployment(4)
    deployment.run(300, lambda: work(2.7))
    assert deployment.run(9, lambda: work(5)) == 4, "the load must last"
    assert 6 <= deployment.run(60, lambda: work(5, missed=50)) <= 7
    assert 6 <= deployment.run(200, lambda: work(5, missed=50 * (deployment.ready == 4))) <= 7
    assert "would have kept the targets" in deployment.scaler.last.reason


def test_it_shrinks_to_what_would_hold_and_only_after_the_delay():
    deployment = Deployment(10)
    assert deployment.run(299, lambda: work(2.2)) == 10
    assert deployment.run(900, lambda: work(2.2)) == 3


def test_noise_about_a_boundary_does_not_make_it_flap():
    rng = random.Random(0)
    for mean in (0.8, 1.5, 2.4):
        deployment = Deployment(2)
        deployment.run(2400, lambda mean=mean: work(mean * rng.uniform(0.8, 1.2)))
        assert len(deployment.counts) <= 3, deployment.counts


def test_bursts_that_keep_coming_back_are_remembered():
    deployment = Deployment()
    for _ in range(8):
        deployment.run(40, lambda: work(4))
        deployment.run(360, lambda: work(0.3))
    assert deployment.counts[1:].count(1) <= 1, deployment.counts
    assert deployment.counts[-1] >= 5


def test_misses_that_the_model_does_not_foresee_add_groups():
    deployment = Deployment(4)
    assert deployment.run(600, lambda: work(2.6, missed=10 if deployment.ready < 6 else 0)) >= 6


def test_a_lone_client_gets_no_second_group_however_busy_it_keeps_the_first():
    assert Deployment().run(300, lambda: work(3, most_open=1)) == 1


def test_it_goes_to_zero_once_nothing_is_open_and_wakes_at_once():
    deployment = Deployment(min_replicas=0)
    assert deployment.run(400, lambda: WorkSample(1)) == 1, "work for spare capacity keeps the last group"
    assert (deployment.run(299), deployment.run(2), deployment.run(1, queued=1)) == (1, 0, 1)


def test_a_paused_model_keeps_its_size():
    assert Deployment(4, min_replicas=0).run(900, lambda: WorkSample(1, paused=1)) == 4


def test_an_explicit_target_of_requests_decides():
    deployment = Deployment(target_requests=10)
    assert deployment.run(30, lambda: work(0.1, most_open=42)) == 5
    assert deployment.run(280, lambda: work(9, most_open=15)) == 5
    assert deployment.run(40, lambda: work(9, most_open=15)) == 2
    assert deployment.run(30, lambda: work(9), max_useful=3) == 3


def test_new_bounds_bind_at_once_and_wider_ones_start_the_delay_again():
    deployment = Deployment(3)
    for count in (5, 0, 2):
        deployment.scaler.set_rules(RULES._replace(min_replicas=count, max_replicas=count))
        assert deployment.run(1, queued=1) == deployment.run(400) == count
    deployment.scaler.set_rules(RULES)
    assert (deployment.run(299), deployment.run(2)) == (2, 1)


def test_a_redeploy_gets_the_count_back():
    deployment = Deployment(6)
    deployment.run(5, lambda: work(4))
    assert deployment.scaler.decide(DeploymentSize(1, 1), 6) == 6


def test_a_build_follows_only_its_own_rules():
    scalers = Scalers()
    scalers.set_rules("old", {"Engine": RULES._replace(max_replicas=1)})
    assert scalers.decide("Engine", "new", DeploymentSize(3, 3), 0) == 3
    assert scalers.decide("Engine", "old", DeploymentSize(3, 3), 1) == 1
    assert scalers.read()["Engine"].reason == "from 3 to 1: max_replicas is 1"


def test_no_replica_may_start_while_a_rollout_holds_them_at_none():
    scalers = Scalers()
    assert scalers.may_start("Prefill")
    scalers.decide("Prefill", RULES._replace(min_replicas=0, max_replicas=0), DeploymentSize(1, 1), 0)
    assert not scalers.may_start("Prefill")


def test_two_samples_that_come_together_are_no_burst():
    assert merge_samples([[work(2), work(2)], [work(1)]], 1) == merge_samples([[work(2)], [work(1)]], 1)
