"""What `quantization=int8` costs in perplexity.

python -m benchmarks.perplexity [--model ID] [--text FILE]
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

from stopline.deployments.config import ModelConfig
from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.model.tokenizer import load_tokenizer

_WINDOW = 512


def score(model: ModelConfig, quantization: str, windows: list[list[int]]) -> tuple[float, torch.Tensor]:
    """The perplexity, and the likeliest token at each position."""
    engine = PyTorchConfig.model_validate(
        {"engine": "pytorch", "device": "cpu", "quantization": quantization}
    )
    runner = load_model(PyTorchSpec(model=model, engine=engine, max_seq_len=_WINDOW, link_path=""))
    blocks = list(range(_WINDOW // runner.capacity.block_size))
    losses, choices = [], []
    for window in windows:
        logits = runner.forward([Chunk(window[:-1], 0, blocks, len(window) - 1)])
        losses.append(F.cross_entropy(logits, torch.tensor(window[1:]), reduction="none"))
        choices.append(logits.argmax(1))
    return math.exp(torch.cat(losses).mean()), torch.cat(choices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: the language reference that comes with Python")
    parser.add_argument("--windows", type=int, default=16, help=f"of {_WINDOW} tokens, spread over the text")
    arguments = parser.parse_args()
    model = ModelConfig(model=arguments.model)
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    ids = load_tokenizer(model).encode(text)
    starts = range(0, len(ids) - 1, max(_WINDOW, len(ids) // arguments.windows))
    windows = [ids[start : start + _WINDOW] for start in starts[: arguments.windows]]
    default, default_choices = score(model, "none", windows)
    int8, int8_choices = score(model, "int8", windows)
    agreement = (default_choices == int8_choices).float().mean()
    print(f"Perplexity over {len(int8_choices)} tokens: default {default:.3f}, int8 {int8:.3f}")
    print(f"int8 changes it by {int8 / default - 1:+.2%}, and keeps {agreement:.1%} of the likeliest tokens")


if __name__ == "__main__":
    main()
