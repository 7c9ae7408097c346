"""The PyTorch backend's `Launcher`."""

import os

from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.pytorch.support.requirements import check_transformers, overflows_float16
from stopline.deployments.engine.pytorch.support.scheme import read_scheme
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate, read_json, takes_images
from stopline.deployments.model.tokenizer.vocabulary import load_vocabulary

# Ranks may share their cores with the rest of the graph, so a thread that waits must soon make way.
# OpenMP spins for under a millisecond. Much less than a wake-up takes, and threads fall asleep in turns.
_POLITE_WAITING = {"GOMP_SPINCOUNT": "30000", "KMP_BLOCKTIME": "0", "OMPI_MCA_mpi_yield_when_idle": "1"}


def check(model: ModelConfig, engine: PyTorchConfig, info: ModelInfo) -> None:
    if engine.quantization != "none" and engine.device == "cuda":
        raise StartupError(
            f"quantization={engine.quantization} runs on CPU only: remove it, or set device=cpu."
        )
    folder = locate(model, weights=False)
    scheme, config = read_scheme(folder), read_json(folder / "config.json")
    model_type = config.get("model_type")
    if engine.dtype == "float16" and overflows_float16(config):
        raise StartupError(f"{model_type} overflows in float16: set dtype=bfloat16 or float32.")
    if engine.rank_python is None:
        check_transformers(config, engine.device != "cuda" and not scheme and not takes_images(model, folder))
    if draft := engine.describe_draft(model):
        _check_draft(model, draft)


def _check_draft(target: ModelConfig, draft: ModelConfig) -> None:
    """Models of one family often differ in their special tokens, and in how many they add at the end."""
    ours = load_vocabulary(target)
    try:
        theirs = load_vocabulary(draft)
    except StartupError as error:
        raise StartupError(f"draft_model: {error}") from None
    special_ids = ours.special_ids | theirs.special_ids
    for token_id, (piece, other) in enumerate(zip(ours.pieces, theirs.pieces, strict=False)):
        if piece != other and piece and other and token_id not in special_ids:
            raise StartupError(
                f"draft_model {draft.model!r} must have the model's tokenizer, "
                f"but its token {token_id} is {other!r}, not {piece!r}."
            )


def fetch_weights(model: ModelConfig, engine: PyTorchConfig) -> None:
    if draft := engine.describe_draft(model):
        locate(draft, weights=True)
    locate(model, weights=True)


def command(python: str, engine: PyTorchConfig) -> list[str]:
    # Under mpi4py, a rank that raises aborts the job. Otherwise it would wait at exit for the others.
    return [python, "-m", "mpi4py", "-m", "stopline.deployments.engine.pytorch"]


def environment(engine: PyTorchConfig) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in _POLITE_WAITING.items()}
