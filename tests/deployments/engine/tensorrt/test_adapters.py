"""Adapters on the library's own LoRA."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stopline.deployments.engine.lora.files import CONFIG, WEIGHTS
from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.engine.tensorrt.llm.arguments import check_settings
from stopline.deployments.engine.tensorrt.versions import Release
from stopline.deployments.messages.errors import StartupError
from tests.support.adapters import describe, save_adapter
from tests.support.sequences import recite, spell
from tests.support.tensorrt_host import NEWEST, OLDEST, gpu

# The double's attention is right only where it adds nothing.
MLP = {"target_modules": ["gate_proj", "up_proj", "down_proj"], "spread": 0.3}
PATTERNS = {"alpha_pattern": {"up_proj": 40}, "rank_pattern": {"down_proj": 70}, "use_rslora": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def models(root, reciter):
    options = {"plain": MLP, "patterns": MLP | PATTERNS, "head": {"target_modules": ["lm_head", "v_proj"]}}
    return {
        name: save_adapter(reciter, root / name, i, **each) for i, (name, each) in enumerate(options.items())
    }


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_adapters_and_the_base_match_peft(start, root, models, version):
    driver = start(version, lora_root=str(root), max_loras=1, max_lora_rank=70)
    names, scored = ["plain", "patterns", "plain"], {"logprobs": 0, "prompt_logprobs": 0}
    requests = [
        recite("1", 5, ending_ids=(), sampling=scored, adapter=describe(root / each)) for each in names
    ]
    for _ in range(2):  # the second time, after each was dropped
        base, *answers = await driver.run_all(recite("2"), *requests)
        assert spell(base.token_ids) == " first line\n second</s>"
        for name, request, answer in zip(names, requests, answers, strict=True):
            token_ids = torch.tensor(request.prompt_ids + answer.token_ids)
            expected = (
                models[name](token_ids[None, :-1]).logits[0].log_softmax(-1).gather(1, token_ids[1:, None])
            )
            found = [each.value for each in answer.admission.prompt_logprobs + answer.logprobs]
            assert found == pytest.approx(expected.flatten().tolist(), abs=1e-3)


async def test_what_the_library_would_ignore_is_refused(start, root, models):
    driver = start(lora_root=str(root))
    head, wide = await driver.run_all(
        *(recite("1", adapter=describe(root / n)) for n in ("head", "patterns"))
    )
    assert "it changes lm_head" in head.failure.message
    assert "max_lora_rank is 64" in wide.failure.message


async def test_a_model_whose_layers_ignore_adapters_does_not_start(start, root, reciter, tmp_path):
    config = shutil.copytree(reciter, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"double_ignores_lora": True}))
    with pytest.raises(StartupError, match="does not apply LoRA"):
        start(model=config.parent, lora_root=str(root))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompt_lookup_tokens": 3}, "speculation"),
        ({"tensorrt_args": {"cuda_graph_config": {"enable_padding": True}}}, "cuda_graph_config"),
        ({"tensor_parallel_size": 2, "ranks_per_node": 1}, "several nodes"),
        ({"tensorrt_args": {"lora_config": {}}}, "lora_adapters"),
    ],
)
def test_settings_that_rule_adapters_out(settings, cause):
    with pytest.raises(StartupError, match=cause):
        check_settings(TensorRTConfig(lora_root="any", **settings), Release(OLDEST), 512)


async def test_a_fused_projection_is_split(start, root, models):
    split, fused = (shutil.copytree(root / "plain", root / name) for name in ("split", "fused"))
    tensors = load_file(root / "plain" / WEIGHTS)
    name = "base_model.model.model.layers.0.mlp.{}_proj.lora_{}.weight".format
    tensors[name("up", "A")] = tensors[name("gate", "A")].clone()
    save_file(tensors, split / WEIGHTS)
    tensors[name("gate_up", "A")] = [tensors.pop(name(each, "A")) for each in ("gate", "up")].pop()
    tensors[name("gate_up", "B")] = torch.cat([tensors.pop(name(each, "B")) for each in ("gate", "up")])
    save_file(tensors, fused / WEIGHTS)
    (fused / CONFIG).write_text(json.dumps({"r": 4}))
    requests = [recite("1", 3, sampling={"logprobs": 2}, adapter=describe(each)) for each in (split, fused)]
    first, second = await start(lora_root=str(root)).run_all(*requests)
    assert first.logprobs == second.logprobs


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_a_group_asks_to_be_replaced_before_adapters_fill_its_memory(
    start, root, models, monkeypatch, tmp_path, version
):
    """On 1.2 that is the GPU's, and on later releases the host's."""
    monkeypatch.setattr(gpu, "GPU_BYTES", 2**20)
    size = (root / "plain" / WEIGHTS).stat().st_size
    driver = start(version, lora_root=str(root), max_loras=1, lora_memory=2 * size)
    requests, answers = [], []
    for number in range(20):
        folder = shutil.copytree(root / "plain", tmp_path / str(number))
        (folder / CONFIG).write_text(json.dumps({"r": 4, "lora_alpha": number + 1}))
        requests.append(recite("1", 2, adapter=describe(folder)))
        answers.append(await driver.run(requests[-1]))
    assert not answers[0].failure
    assert {(each.failure.kind, each.failure.code) for each in answers if each.failure} == {
        ("overloaded", "group_spent")
    }
    again, base = await driver.run_all(requests[0], recite("2"))
    assert (again.token_ids, base.failure) == (answers[0].token_ids, None)
