"""sentence-transformers' modules: from the states of an input's tokens to its vector."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.pooling.config import Module


def pool(modes: list[str], states: Tensor, mask: Tensor) -> Tensor:
    """`[inputs, tokens, width]` to `[inputs, width * modes]`, over the run of tokens that `mask` marks."""
    return torch.cat([_POOLS[mode](states, mask) for mode in modes], dim=1)


def _sum(states: Tensor, weights: Tensor) -> Tensor:
    return (weights.float()[:, None] @ states.float())[:, 0]


def _total(weights: Tensor) -> Tensor:
    return weights.sum(1, keepdim=True).float().clamp_min(1e-9)


def _places(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


def pick(states: Tensor, places: Tensor) -> Tensor:
    return states[torch.arange(len(states), device=states.device), places]


_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: pick(states, mask.int().argmax(1)).float(),
    "lasttoken": lambda states, mask: pick(states, _places(mask).argmax(1)).float(),
    "max": lambda states, mask: states.masked_fill(~mask[..., None], -torch.inf).amax(1).float(),
    "mean": lambda states, mask: _sum(states, mask) / _total(mask),
    "mean_sqrt_len_tokens": lambda states, mask: _sum(states, mask) / _total(mask).sqrt(),
    "weightedmean": lambda states, mask: _sum(states, _places(mask)) / _total(_places(mask)),
}


class _Dense(nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        options = module.options
        inputs, outputs = options["in_features"], options["out_features"]
        self.linear = nn.Linear(inputs, outputs, bias=options.get("bias", True))
        self.activation = load_activation(options.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if options.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _LayerNorm(nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(module.options["dimension"])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


def load_layer(module: Module) -> nn.Module:
    """One of the modules that work on a pooled vector."""
    if module.kind == "Normalize":
        return _Normalize()
    assert module.folder is not None
    try:
        layer = _Dense(module) if module.kind == "Dense" else _LayerNorm(module)
        layer.load_state_dict(load_file(module.folder / "model.safetensors"))
    except (KeyError, OSError, RuntimeError, SafetensorError) as error:
        raise StartupError(f"cannot load the module {module.folder.name}: {one_line(error)}") from None
    return layer


def load_activation(path: str) -> nn.Module:
    kind = getattr(nn, path.rpartition(".")[2], None)
    if not (path.startswith("torch.nn.") and isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise StartupError(f"the activation {path} is not supported: it is not one of torch.nn's")
    return kind()
