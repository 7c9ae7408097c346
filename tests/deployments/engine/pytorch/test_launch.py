import json
import subprocess
import sys

import pytest

from stopline.deployments.engine.pytorch import launch
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model import transformers_compat

LLAMA = {
    "model_type": "llama",
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
}


def check(folder, config, **engine):
    (folder / "config.json").write_text(json.dumps(LLAMA | config))
    info = ModelInfo(identity="", max_seq_len=4096, vocab_size=10, eos_token_ids=())
    launch.check(ModelConfig(model=str(folder)), PyTorchConfig(**engine), info)


@pytest.mark.parametrize(
    ("config", "engine", "reason"),
    [
        ({"model_type": "nonesuch"}, {}, "cannot serve the architecture 'nonesuch', which transformers"),
        ({"model_type": "gemma3"}, {"dtype": "float16"}, "gemma3 overflows in float16: set dtype=bfloat16"),
        ({"model_type": "glm4_moe"}, {"dtype": "float16"}, "overflows in float16"),
        ({}, {"quantization": "int8", "device": "cuda"}, "CPU only"),
    ],
)
def test_refusals_are_one_line(tmp_path, config, engine, reason):
    with pytest.raises(StartupError, match=reason) as refusal:
        check(tmp_path, config, **engine)
    assert "\n" not in str(refusal.value)


def test_an_architecture_that_transformers_has_passes(tmp_path):
    assert check(tmp_path, {"model_type": "mixtral"}, tensor_parallel_size=4, dtype="float16") is None


def test_transformers_4_is_enough_for_the_llama_shaped_families_on_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers_compat, "version", lambda name: "4.57.3")
    check(tmp_path, {}, device="cpu")
    check(tmp_path, {"model_type": "mixtral"}, rank_python="/another/python")
    for config, engine in (({"model_type": "mixtral"}, {}), ({}, {"device": "cuda"})):
        with pytest.raises(StartupError, match=r"needs transformers 5 for this model, and 4\.57\.3 is"):
            check(tmp_path, config, **engine)


def test_the_operators_variables_win(monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    assert launch.environment(PyTorchConfig())["GOMP_SPINCOUNT"] == "7"


def test_it_imports_neither_torch_nor_mpi():
    code = f"import sys, {launch.__name__}; print(sorted({{'torch', 'mpi4py'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
