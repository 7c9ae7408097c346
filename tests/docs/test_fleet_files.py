"""The cluster file and the Serve configs pass Ray's own validation, and their `args` build a graph."""

import copy
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import validate_config
from ray.serve._private.build_app import build_app
from ray.serve.schema import ServeDeploySchema

from stopline import build

ROOT = Path(__file__).parents[2]


def load(path):
    return yaml.safe_load((ROOT / path).read_text())


CLUSTER = load("cluster.yaml")
PRODUCTION = load("docs/examples/production.yaml")
KUBERAY = yaml.safe_load(load("docs/examples/rayservice.yaml")["spec"]["serveConfigV2"])


def build_stages(config, reciter):
    """With a model that is at hand in place of the config's."""
    [application] = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == "app:build"
    graph = build({**application.args, "model": str(reciter), "max_seq_len": 2048})
    stages = {stage.name: stage for stage in build_app(graph, name="default").deployments}
    assert {override.name for override in application.deployments} <= stages.keys()
    return stages


def test_the_cluster_file_is_valid():
    config = copy.deepcopy(CLUSTER)
    config["available_node_types"]["head"] |= {"min_workers": 0, "max_workers": 0}  # as `ray up` fills in
    assert validate_config(config) is None


def test_the_cluster_exposes_only_the_ingress_and_needs_both_secrets():
    [rule] = CLUSTER["provider"]["security_group"]["IpPermissions"]
    assert (rule["FromPort"], rule["ToPort"]) == (
        PRODUCTION["http_options"]["port"],
        PRODUCTION["grpc_options"]["port"],
    )
    assert "--env RAY_AUTH_MODE=token" in CLUSTER["docker"]["run_options"]
    for commands in (CLUSTER["head_start_ray_commands"], CLUSTER["worker_start_ray_commands"]):
        [start] = [command for command in commands if "ray start" in command]
        assert "STOPLINE_API_KEY=" in start
    deployed = CLUSTER["head_start_ray_commands"][-1].removeprefix("serve deploy /opt/stopline/")
    assert load(deployed) == PRODUCTION


@pytest.mark.parametrize("config", [PRODUCTION, KUBERAY], ids=["production", "kuberay"])
def test_the_graph_builds_on_a_head_without_gpus_and_its_groups_fit_the_workers(config, reciter):
    stages = build_stages(config, reciter)
    assert stages.keys() == {"Ingress", "Preprocessor", "Engine", "Postprocessor"}
    assert all(stage._deployment_config.autoscaling_config.max_replicas > 1 for stage in stages.values())
    worker = CLUSTER["available_node_types"]["gpu"]
    assert stages["Engine"].ray_actor_options["num_gpus"] == worker["resources"]["GPU"]
