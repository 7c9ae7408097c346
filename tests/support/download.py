"""Fetches the hub models that the tests use, unless they are cached: python -m tests.support.download"""

from huggingface_hub import try_to_load_from_cache

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.files.locating import locate

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)

if __name__ == "__main__":
    for model in MODELS:
        if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
            locate(ModelConfig(model=model), weights=True)
