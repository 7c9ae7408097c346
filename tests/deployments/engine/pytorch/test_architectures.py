"""Each kind of architecture against transformers, by both models, alone and split over ranks."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from benchmarks.architectures import ENGINE, load_reference, measure_error, serve
from benchmarks.tiny_configs import MAX_SEQ_LEN, save_random_model
from stopline.deployments.engine.mpi import mpirun
from stopline.deployments.engine.pytorch import launch
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.pytorch.runner import Runner, load_model
from stopline.deployments.engine.pytorch.support.architectures import ARCHITECTURES
from stopline.deployments.engine.scheduling.batch import NO_STATE, Chunk
from tests.support.adapters import load_adapter, predict_mixes, run_mixes, save_adapter
from tests.support.image_chats import CHATS, NUM_TOKENS, assert_same
from tests.support.image_models import Reference
from tests.support.quantized import save_quantized
from tests.support.tiny_models import CASES, make_spec, run_steps, save_checkpoint

COMPILERS = {"native": os.environ.get("CC", "cc"), "no-compiler": "false"}
# The general model needs no case for each family, since it knows none. `ADAPTED` runs more base models.
ROUTES = [("llama-biased", "no-compiler"), ("llama-dynamic", "no-compiler"), ("gpt2", "no-compiler")]
# The other cases are split as one of these is, or one of `ADAPTED`.
SPLIT_ROUTES = [("llama", "native"), ("qwen3", "native"), ("glm4", "native")]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "rope_theta": 100.0}
LLAMA_4 = "chunked attention, and experts that transformers does not route"
KINDS = {
    "scaled logits": ("granite", {"logits_scaling": 8.0, "attention_multiplier": 0.4}),
    "windows": ("cohere2", {"num_key_value_heads": 1}),  # which two ranks must both hold
    "windows on the fused model": ("gemma2", {}),
    "fused heads": ("gpt_neox", {}),
    "norms across heads": ("olmo2", {}),
    # One prompt is beyond the trained length, and another crosses it while it generates.
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 99}),
    "experts": ("qwen3_moe", {"num_experts": 5}),
    "sinks": ("gpt_oss", {}),
    "latent attention": ("deepseek_v3", {}),
    "recurrent state": ("qwen3_5_text", {}),
    "convolution state": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "state that a chunk restarts": ("mamba", {}),
    LLAMA_4: ("llama4_text", {"no_rope_layer_interval": 2}),
    "borrowed keys": ("gemma4_text", {"num_hidden_layers": 4}),
}
SPLIT_KINDS = ["windows", "fused heads", "norms across heads", "experts", "sinks", "latent attention"]
SPLIT_KINDS += ["recurrent state", LLAMA_4]
QUANTIZED = ("fp8-channel", "fp8-block", "awq", "gptq-act-order")
IMAGE_FAMILIES = ("qwen3_vl", "gemma3")
IDLE_S = 0.5
PATTERNS = {
    "rank_pattern": {"o_proj": 37, r"0\.mlp\..*": 1},
    "alpha_pattern": {r"^model\.layers\.1\..*": 3.5},
}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
# Two adapters for each, which share its steps with each other and with the base model.
ADAPTERS = {
    "llama": [{**PATTERNS, "use_rslora": True}, {**TABLES, "ensure_weight_tying": True}],
    "llama-biased": [{"target_modules": r".*\.1\..*\.(k|down)_proj", "r": 130, "spread": 0.2}, TABLES],
    "gemma2": [TABLES, {"target_modules": ["up_proj"], "layers_to_transform": 1}],
    "phi3": [{}, {"target_modules": ["qkv_proj"], "lora_alpha": 1}],
    "gpt2": [{}, {"target_modules": ["c_attn", "wte", "wpe", "lm_head"], "r": 3}],
}
ADAPTED = [(case, "native") for case in ADAPTERS] + [(case, "no-compiler") for case in ("gemma2", "phi3")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("architectures")


@pytest.fixture(scope="module")
def references(folder):
    cases = {"gemma3", *(case for case, _ in ROUTES + SPLIT_ROUTES + ADAPTED)}
    return {case: save_checkpoint(case, folder / case) for case in cases}


@pytest.fixture(scope="module")
def kinds(folder):
    """transformers' model of each."""
    for kind, (model_type, changes) in KINDS.items():
        save_random_model(model_type, folder / kind, **{"num_hidden_layers": 2} | changes)
    return {kind: load_reference(folder / kind) for kind in KINDS}


@pytest.fixture(scope="module")
def adapted(folder, references):
    """Each case's two folders, and peft's logits."""
    found = {}
    for case, pair in ADAPTERS.items():
        folders = [str(folder / f"{case} {seed}") for seed in range(2)]
        models = [save_adapter(folder / case, folders[seed], seed, **pair[seed]) for seed in range(2)]
        found[case] = folders, predict_mixes(models)
    return found


@pytest.fixture(scope="module")
def quantized(folder):
    return {case: save_quantized(case, folder / case) for case in QUANTIZED}


@pytest.fixture(scope="module")
def results(folder, references, kinds, adapted, quantized, image_model):
    """One MPI job runs them all, since starting it takes longer than they do."""

    def job(case, route="native", **options):
        return {"model": str(folder / case), "compilers": [COMPILERS[route]] * 2, **options}

    jobs = {
        **{f"{case} {route}": job(case, route) for case, route in SPLIT_ROUTES},
        **{kind: job(kind, generates=True) for kind in SPLIT_KINDS},
        **{
            f"{case} {route} adapted": job(case, route, lora_root="any", adapters=adapted[case][0])
            for case, route in ADAPTED
        },
        **{case: job(case, dtype="float32") for case in QUANTIZED},
        **{f"{each} images": job(image_model(each), has_images=True) for each in IMAGE_FAMILIES},
        "gloo": job("llama-biased", "no-compiler", collectives="gloo"),
        "one compiler": job("gemma3", idle_s=IDLE_S) | {"compilers": list(COMPILERS.values())},
        "too small for one rank": job("llama", kv_cache_memory=200_000),
    }
    (folder / "jobs.json").write_text(json.dumps(jobs))
    engine = PyTorchConfig(tensor_parallel_size=2)
    command = [sys.executable, "-m", "mpi4py", "-m", "tests.support.rank_job", str(folder)]
    exported = mpirun.rank_environment(engine) | launch.environment(engine)
    (folder / "mpi").mkdir()
    arguments, environment = mpirun.build_call(engine, command, exported, folder / "mpi", None)
    subprocess.run(arguments, env=environment, check=True, stdin=subprocess.DEVNULL, start_new_session=True)
    return torch.load(folder / "results.pt")


def assert_same_logits(logits, reference):
    torch.testing.assert_close(logits, reference, atol=5e-5, rtol=0)


def test_every_row_of_the_table_has_a_case():
    assert {model_type for model_type, _ in CASES.values()} >= set(ARCHITECTURES)


@pytest.mark.parametrize(("case", "route"), ROUTES)
def test_one_rank(folder, references, monkeypatch, case, route):
    monkeypatch.setenv("CC", COMPILERS[route])
    model = load_model(make_spec(folder / case))
    assert "torch kernels" in model.description
    assert_same_logits(run_steps(model), references[case])


@pytest.mark.parametrize(("case", "route"), SPLIT_ROUTES)
def test_two_ranks(results, references, case, route):
    assert_same_logits(results[f"{case} {route}"]["logits"], references[case])


@pytest.mark.parametrize(("case", "route"), ADAPTED)
def test_adapters_on_one_rank(folder, adapted, monkeypatch, case, route):
    monkeypatch.setenv("CC", COMPILERS[route])
    folders, reference = adapted[case]
    assert_same_logits(
        run_mixes(Runner(load_model(make_spec(folder / case, lora_root="any"))), folders), reference
    )


@pytest.mark.parametrize(("case", "route"), ADAPTED)
def test_adapters_on_two_ranks(results, adapted, case, route):
    assert_same_logits(results[f"{case} {route} adapted"]["logits"], adapted[case][1])


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("recurrent state", "all-linear"), ("state that a chunk restarts", ["in_proj", "x_proj"])],
)
def test_adapters_on_layers_with_state(folder, kinds, kind, targets):
    model = save_adapter(folder / kind, folder / f"{kind} 0", target_modules=targets)
    runner = Runner(load_model(make_spec(folder / kind, lora_root="any")))
    digests, ids = ["", load_adapter(runner, folder / f"{kind} 0")], list(range(3, 15))
    for spans in [[(0, 5), (0, 5)], [(5, 8), (5, 11)], [(8, 9), (11, 12)]]:
        chunks = [
            Chunk(ids[start:end], start, [i], 1, state=(i if start else NO_STATE, i), adapter=digests[i])
            for i, (start, end) in enumerate(spans)
        ]
        logits = runner.forward(chunks)
    with torch.no_grad():
        expected = [kinds[kind](torch.tensor([ids[:9]])), model(torch.tensor([ids]))]
    assert_same_logits(logits, torch.stack([each.logits[0, -1] for each in expected]))


@pytest.fixture(scope="module")
def load_kind(folder, kinds):
    return cache(lambda kind: load_model(make_spec(folder / kind, MAX_SEQ_LEN, **ENGINE)))


@pytest.mark.parametrize("case", QUANTIZED)
def test_quantized_on_two_ranks(results, quantized, case):
    torch.testing.assert_close(results[case]["logits"], quantized[case], atol=2e-4, rtol=0)
    assert "packed in" in results[case]["description"] and "widened" not in results[case]["description"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_one_rank(folder, kinds, load_kind, kind):
    spec = make_spec(folder / kind, MAX_SEQ_LEN, **ENGINE)
    assert measure_error(kinds[kind], serve(load_kind(kind), spec)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("sinks", [(24, 2, 16), (None, 2, 16)]),
        ("latent attention", [(None, 1, 24 + 8)] * 2),
        ("recurrent state", [(None, 2, 16)]),
        ("borrowed keys", [(24, 2, 16), (None, 2, 512)]),
    ],
)
def test_the_cache_has_only_what_each_layer_needs(load_kind, kind, layers):
    model = load_kind(kind)
    assert [(each.window, each.num_kv_heads, each.key_size) for each in model.network.layers] == layers
    assert set(model.capacity.window_blocks) == {window for window, _, _ in layers if window}
    assert bool(model.capacity.num_states) == (kind == "recurrent state")


def test_llama_4_runs_only_the_experts_that_a_token_chose(load_kind):
    model, calls = load_kind(LLAMA_4), []
    mixture = model.network.module.model.layers[0].feed_forward
    with mixture.experts.ups.register_forward_pre_hook(lambda _, given: calls.append(len(given[0]))):
        model.forward([Chunk([3, 4, 5], 0, [0], 1)])
    assert sum(calls) == 3 * mixture.top_k < 3 * len(mixture.experts.ups)


def count_mixer_calls(model, chunks):
    """The sequences and tokens of each call of the first layer's mixer."""
    calls, mixer = [], model.network.module.backbone.layers[0].mixer
    with mixer.in_proj.register_forward_pre_hook(lambda _, rows: calls.append(rows[0].shape[:2])):
        return model.forward(chunks).clone(), calls


def test_a_mixer_that_restarts_takes_the_resumed_sequences_together(kinds, load_kind):
    model, ids = load_kind("state that a chunk restarts"), list(range(3, 15))
    model.forward([Chunk(ids[:2], 0, [i], 0, state=(NO_STATE, i)) for i in range(3)])
    ends = (5, 7, 6)
    logits, calls = count_mixer_calls(
        model, [Chunk(ids[2:end], 2, [i], 1, state=(i, i)) for i, end in enumerate(ends)]
    )
    assert calls == [(3, 1), (3, 1), (3, 1), (2, 1), (1, 1)]
    assert model.capacity.max_resumed_tokens == 128
    expected = kinds["state that a chunk restarts"](torch.tensor([ids])).logits[0]
    assert_same_logits(logits, expected[[end - 1 for end in ends]])


def test_a_scan_takes_few_sequences_at_once_since_it_pads_each(tmp_path):
    save_random_model("mamba2", tmp_path, num_hidden_layers=1)
    model = load_model(make_spec(tmp_path, MAX_SEQ_LEN, max_batch_size=20))
    prompts = [[3 + i, 4, 5] for i in range(20)]
    logits, calls = count_mixer_calls(
        model, [Chunk(ids, 0, [i], 1, state=(NO_STATE, i)) for i, ids in enumerate(prompts)]
    )
    assert calls == [(8, 3), (8, 3), (4, 3)]
    assert model.capacity.max_resumed_tokens is None
    assert_same_logits(logits, load_reference(tmp_path)(torch.tensor(prompts)).logits[:, -1])


@pytest.mark.parametrize("kind", SPLIT_KINDS)
def test_each_kind_on_two_ranks(results, kinds, kind):
    assert measure_error(kinds[kind], results[kind]["answers"]) < 1e-4


@pytest.mark.parametrize(
    "kind", ["fused heads", "experts", "sinks", "latent attention", "recurrent state", LLAMA_4]
)
def test_a_rank_holds_about_half_of_each_kind(results, kinds, kind):
    whole = 2 * kinds[kind].num_parameters()
    assert 0.4 * whole < min(results[kind]["held_bytes"]) <= max(results[kind]["held_bytes"]) < 0.65 * whole
    assert results[kind]["weight_bytes"] == pytest.approx(results[kind]["held_bytes"], rel=0.1)


def test_sums_through_torch_distributed_as_on_gpus(results, references):
    assert_same_logits(results["gloo"]["logits"], references["llama-biased"])


def test_ranks_agree_on_a_route_when_only_one_has_a_compiler(results, references):
    assert_same_logits(results["one compiler"]["logits"], references["gemma3"])


def test_ranks_divide_the_weights_and_the_cache(folder, results):
    whole, split = load_model(make_spec(folder / "llama")), results["llama native"]
    assert sum(split["weight_bytes"]) == pytest.approx(whole.weight_bytes, rel=0.01)  # each has the norms
    assert split["block_bytes"] == [whole.block_bytes // 3, whole.block_bytes * 2 // 3]


def test_an_idle_follower_sleeps(results):
    assert results["one compiler"]["idle_cpu_s"][1] < 0.1 * IDLE_S


def test_one_ranks_failure_to_start_reaches_all(results):
    first, second = results["too small for one rank"]["errors"]
    assert first == second
    assert "raise kv_cache_memory" in first


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_images_on_two_ranks(results, image_model, family):
    reference = Reference(image_model(family))
    assert_same(results[f"{family} images"], [reference.answer(chat, NUM_TOKENS) for chat in CHATS])
