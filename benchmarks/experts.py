"""Writes a mixture of experts with random weights, for `benchmarks.peers`.

python -m benchmarks.experts FOLDER

Its layers have the shapes of Qwen3-30B-A3B's. It has fewer of them, and SmolLM2's tokenizer.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import MODELS

SHAPES = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 8192,
}
_POOL_SIZE = 10_000_019  # a prime, so that no two rows of a matrix are alike


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=4, help="of 1.2 GB each")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODELS[0])
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=options.layers, **SHAPES, **tokens)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    pool = (torch.randn(2 * _POOL_SIZE) * 0.01).bfloat16()  # far quicker than drawing every weight
    for parameter in model.parameters():
        for part in parameter.view(-1).split(_POOL_SIZE):
            part.copy_(pool[torch.randint(_POOL_SIZE, ()) :][: len(part)])
        if parameter.ndim == 1:
            parameter.fill_(1)
    # Each token then outweighs its context, so tokens take different experts, as in a trained model.
    model.get_input_embeddings().weight.mul_(100)
    model.save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
