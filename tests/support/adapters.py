"""Random adapters that peft makes and saves, and the fixed steps of `tiny_models` run with them."""

import asyncio
import warnings
from pathlib import Path

import torch

from stopline.deployments.engine.lora.files import read_files
from stopline.deployments.messages import Adapter
from tests.support.tiny_models import predict_steps, run_steps

# Which adapter each sequence has, in each run. The first and the third share a block.
_MIXES = [(0, 1, 0), (None, 0, None), (1, None, 1)]


@torch.no_grad()
def save_adapter(base, folder, seed=0, spread=0.1, **options):
    """Returns peft's model, in float32."""
    from peft import LoraConfig, get_peft_model  # a rank must be able to do without
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear", **options}))
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread)
        model.save_pretrained(folder)
    return model.eval()


def describe(folder):
    files = read_files(folder, 2**30)
    return Adapter(folder.name, str(folder), files.digest, len(files.weights))


def predict_mixes(models):
    """What `run_mixes` should give, from peft's two models."""
    with models[0].disable_adapter():
        parts = {None: predict_steps(models[0])}
    parts |= {index: predict_steps(model) for index, model in enumerate(models)}
    return torch.cat([parts[mix[i]][place][1] for mix in _MIXES for place, (i, _) in enumerate(parts[None])])


def load_adapter(runner, folder):
    """Returns its digest."""
    adapter = describe(Path(folder))
    asyncio.run(runner.load(adapter))
    return adapter.digest


def run_mixes(runner, folders):
    digests = {index: load_adapter(runner, folder) for index, folder in enumerate(folders)}
    logits = torch.cat([run_steps(runner, [digests.get(each, "") for each in mix]) for mix in _MIXES])
    for digest in digests.values():
        runner.drop(digest)
    return logits
