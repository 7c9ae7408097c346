"""The cluster file and the Serve configs pass Ray's own validation, and their `args` build a graph."""

import copy
import json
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
SERVICE, CLAIM = yaml.safe_load_all((ROOT / "docs/examples/rayservice.yaml").read_text())
KUBERAY = SERVICE["spec"]["rayClusterConfig"]
GROUPS = {"head": KUBERAY["headGroupSpec"]} | {
    each["groupName"]: each for each in KUBERAY["workerGroupSpecs"]
}


def build_stages(config, reciter, **changes):
    """With a model that is at hand in place of the config's."""
    [application] = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == "stopline:build"
    graph = build({**application.args, "model": str(reciter), "max_seq_len": 2048, **changes})
    stages = {stage.name: stage for stage in build_app(graph, name="default").deployments}
    assert not application.deployments  # an override replaces a whole block of the options that are built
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


def test_the_graph_builds_on_a_head_without_gpus_and_its_groups_fit_the_workers(reciter):
    stages = build_stages(PRODUCTION, reciter)
    assert stages.keys() == {"Ingress", "Preprocessor", "Engine", "Postprocessor"}
    worker = CLUSTER["available_node_types"]["gpu"]
    assert stages["Engine"].ray_actor_options["num_gpus"] == worker["resources"]["GPU"]


def test_a_stages_resources_change_and_the_rest_stays(reciter):
    gpu = {"accelerator_type:L40S": 0.01}
    stages = build_stages(PRODUCTION, reciter, engine_resources=gpu)
    expected = {
        "Ingress": (1, {"stages": 1}),
        "Preprocessor": (1, {"stages": 1}),
        "Engine": (16, gpu),
        "Postprocessor": (1, {"stages": 1}),
    }
    for name, stage in stages.items():
        actor = stage.ray_actor_options
        assert (actor["num_cpus"], actor["resources"]) == expected[name]
        assert actor["runtime_env"]["env_vars"]["RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD"] == "0"
    assert stages["Engine"].ray_actor_options["num_gpus"] == 4


def test_kuberay_deploys_the_same_config_on_the_same_ray_and_ports():
    assert yaml.safe_load(SERVICE["spec"]["serveConfigV2"]) == PRODUCTION
    ray = f"ray[serve]=={KUBERAY['rayVersion']}"
    assert ray in (ROOT / "docs/examples/Dockerfile").read_text()
    assert ray in " ".join(CLUSTER["setup_commands"])
    assert GROUPS.keys() == CLUSTER["available_node_types"].keys()
    [head] = GROUPS["head"]["template"]["spec"]["containers"]
    ports = [port["containerPort"] for port in head["ports"] if port["name"].startswith("serve")]
    assert ports == [PRODUCTION["http_options"]["port"], PRODUCTION["grpc_options"]["port"]]


@pytest.mark.parametrize("name", GROUPS)
def test_each_pod_is_like_its_node_and_has_the_secrets_and_the_weights(name):
    group, node = GROUPS[name], CLUSTER["available_node_types"][name]
    [container] = group["template"]["spec"]["containers"]
    custom = json.loads(json.loads(group["rayStartParams"].get("resources", '"{}"')))  # quoted for a shell
    assert custom.get("stages") == node["resources"].get("stages")
    assert container["resources"]["limits"].get("nvidia.com/gpu") == node["resources"].get("GPU")
    assert group.get("maxReplicas") == node.get("max_workers")

    variables = {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}
    options = CLUSTER["docker"]["run_options"]
    wanted = dict(each.removeprefix("--env ").split("=") for each in options if each.startswith("--env "))
    assert wanted.pop("RAY_AUTH_MODE") == KUBERAY["authOptions"]["mode"]
    assert {name: variables.get(name) for name in wanted} == wanted
    assert all("secretKeyRef" in variables[secret] for secret in ("STOPLINE_API_KEY", "HF_TOKEN"))
    [mount], [volume] = container["volumeMounts"], group["template"]["spec"]["volumes"]
    assert (mount["mountPath"], mount["name"]) == (variables["HF_HOME"], volume["name"])
    assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
