import json
import subprocess
import sys

import pytest

from stopline.deployments.config import ModelConfig
from stopline.deployments.engine.pytorch import launch
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.errors import StartupError
from stopline.deployments.messages import ModelInfo

LLAMA = {
    "model_type": "llama",
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
}
LONGROPE = {"type": "longrope", "long_factor": [2.0], "short_factor": [1.0]}


def check(folder, config, **engine):
    (folder / "config.json").write_text(json.dumps(LLAMA | config))
    info = ModelInfo(identity="", revision=None, max_seq_len=4096, vocab_size=10, eos_token_ids=())
    launch.check(ModelConfig(model=str(folder)), PyTorchConfig(**engine), info)


@pytest.mark.parametrize(
    ("config", "engine", "reason"),
    [
        ({"model_type": "mixtral"}, {}, "cannot serve the architecture 'mixtral'; it serves llama"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantized checkpoint"),
        ({"use_bidirectional_attention": True}, {}, "causal decoders only"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "set max_seq_len=2048"),
        ({"rope_scaling": LONGROPE, "original_max_position_embeddings": 512}, {}, "set max_seq_len=512"),
        (
            {"rope_parameters": {**LONGROPE, "original_max_position_embeddings": 256}},
            {},
            "set max_seq_len=256",
        ),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, {}, "dynamic rotary"),
        ({}, {"tensor_parallel_size": 4}, "set it to 3 or less"),
        ({}, {"quantization": "int8", "device": "cuda"}, "CPU only"),
    ],
)
def test_refusals_are_one_line(tmp_path, config, engine, reason):
    with pytest.raises(StartupError, match=reason) as refusal:
        check(tmp_path, config, **engine)
    assert "\n" not in str(refusal.value)


def test_a_rank_for_each_key_value_head_is_allowed(tmp_path):
    assert check(tmp_path, {"rope_scaling": {"rope_type": "yarn"}}, tensor_parallel_size=3) is None


def test_the_operators_variables_win(monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    assert launch.environment(PyTorchConfig())["GOMP_SPINCOUNT"] == "7"


def test_it_imports_neither_torch_nor_mpi():
    code = f"import sys, {launch.__name__}; print(sorted({{'torch', 'mpi4py'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
