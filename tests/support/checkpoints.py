"""Checkpoints as a trainer leaves them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def retrain(base, folder, seed):
    """Only config.json and the weights, each matrix of which has moved."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(base / "config.json", folder)
    generator = torch.Generator().manual_seed(seed)
    tensors = load_file(base / "model.safetensors")
    for tensor in tensors.values():
        if tensor.ndim > 1 and tensor.is_floating_point():
            tensor += torch.randn(tensor.shape, generator=generator) * tensor.float().std()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
