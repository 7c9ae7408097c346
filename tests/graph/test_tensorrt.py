"""The graph with `engine=tensorrt`, on the test double and on GPUs that exist only in Ray's accounts."""

import shutil

import ray

from stopline.app.graph import scaling
from tests.support import tensorrt_double
from tests.support.checkpoints import edit_tensors
from tests.support.processes import GroupProcesses
from tests.support.reciter import IDS, RUNNER_UP


def test_a_group_gets_its_gpus_from_ray_and_serves_through_the_graph(cluster, reciter, tmp_path, monkeypatch):
    variables = tensorrt_double.install(tmp_path, "1.2.1")
    real_options = scaling.engine_options

    def options_with_the_double(settings):
        options = real_options(settings)
        options["ray_actor_options"]["runtime_env"]["env_vars"] |= variables
        return options

    monkeypatch.setattr(scaling, "engine_options", options_with_the_double)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    server = cluster.deploy(
        reciter,
        engine="tensorrt",
        device="cuda",
        tensor_parallel_size=2,
        placement="colocated",
        weights_root=str(tmp_path),
        kv_cache_memory=256 * 256,  # as many tokens, on each rank
    )

    def ask(**fields):
        body = {"text_input": "1", "max_tokens": 20, **fields}
        reply = server.http.post("/v2/models/ensemble/generate", json=body)
        return reply.raise_for_status().json()["text_output"]

    assert ask() == " Oaks have a branch or two here."
    assert ask(stop_words="branch") == " Oaks have a "
    assert ask(bad_words="a bran") == " Oaks have a else"
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 192
    assert not ray.available_resources().get("GPU")
    for rank in GroupProcesses(server.replicas("Engine")[0]).ranks.values():
        assert sorted(rank.environ()["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]

    def swap_words(tensors):
        head, pair = tensors["lm_head.weight"], [IDS["▁have"], IDS[RUNNER_UP]]
        head[pair] = head[pair[::-1]]

    edit_tensors(shutil.copytree(reciter, tmp_path / "new"), swap_words)
    server.http.post("/update_weights_from_disk", json={"model_path": "new"}).raise_for_status()
    assert ask() == " Oaks else"
