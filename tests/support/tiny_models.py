"""Tiny random checkpoints of every architecture, and a fixed series of steps to run on them."""

import torch

from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.messages.config import ModelConfig

VOCAB_SIZE = 131
MAX_SEQ_LEN = 128

# Nothing divides evenly, by two ranks or by a vector's width.
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": MAX_SEQ_LEN,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED_WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3_ROTARY = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
CASES = {
    "llama": ("llama", {"head_dim": 64, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_scaling": {**_LLAMA3_ROTARY, "original_max_position_embeddings": 32}}),
    "llama-dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-relu": ("llama", {"hidden_act": "relu"}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **_MIXED_WINDOWS}),
    "qwen3": ("qwen3", {"head_dim": 40, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_moe-normalized": ("qwen3_moe", {**_EXPERTS, "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "intermediate_size": 100}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **_MIXED_WINDOWS},
    ),
    "gemma3": ("gemma3_text", {"head_dim": 16, "query_pre_attn_scalar": 20, **_MIXED_WINDOWS}),
    "phi3": ("phi3", {"sliding_window": 21}),
    "phi3-longrope": (
        "phi3",
        {
            "max_position_embeddings": 4 * MAX_SEQ_LEN,
            "original_max_position_embeddings": MAX_SEQ_LEN,
            "partial_rotary_factor": 0.5,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0] * 3},
        },
    ),
    "glm": ("glm", {"head_dim": 16}),
    "glm4": ("glm4", {"head_dim": 16}),
    "gpt2": ("gpt2", {"num_attention_heads": 3, "n_inner": 101, "scale_attn_by_inverse_layer_idx": True}),
}


def _random_ids(count, seed):
    return torch.randint(VOCAB_SIZE, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


# The third begins with the first's first block.
SEQUENCES = [_random_ids(75, 0), _random_ids(23, 1), _random_ids(75, 0)[:16] + _random_ids(25, 2)]
_BLOCKS = [[5, 0, 9, 3, 7], [8, 1], [5, 6, 2]]
# Each step's (sequence, start, end, number of logits).
_STEPS = [
    [(0, 0, 7, 0)],
    [(2, 16, 37, 21), (0, 7, 40, 30), (1, 0, 1, 1)],
    [(1, 1, 20, 1), (0, 40, 72, 32), (2, 37, 38, 1)],
    *([(0, 72 + i, 73 + i, 1), (1, 20 + i, 21 + i, 1), (2, 38 + i, 39 + i, 1)] for i in range(3)),
]


def save_checkpoint(case, folder, dtype=torch.bfloat16, **overrides):
    """Returns transformers' float32 logits for `run_steps`."""
    from transformers import AutoConfig, AutoModelForCausalLM  # a rank must be able to do without

    model_type, options = CASES[case]
    config = AutoConfig.for_model(model_type, **{**_COMMON, **options, **overrides})
    return save_model(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), folder, dtype)


@torch.no_grad()
def save_model(model, folder, dtype, **options):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.eval().parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_((noise * 0.15 if parameter.ndim > 1 else parameter + noise * 0.2).to(dtype))
    parts = predict_steps(model)
    model.to(dtype).save_pretrained(folder, **options)
    return torch.cat([logits for _, logits in parts])


@torch.no_grad()
def predict_steps(model):
    """For each chunk of `run_steps`, its sequence and the logits that transformers' model gives."""
    logits = [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in SEQUENCES]
    return [(i, logits[i][end - count : end]) for step in _STEPS for i, _, end, count in step]


def run_steps(model, adapters=("", "", "")):
    """Chunked prompts, scattered blocks, a block shared within a step, and decoding."""
    logits = []
    for step in _STEPS:
        chunks = [
            Chunk(SEQUENCES[i][start:end], start, _BLOCKS[i], count, adapter=adapters[i])
            for i, start, end, count in step
        ]
        logits.append(model.forward(chunks).clone())
    return torch.cat(logits)


def make_spec(model, max_seq_len=MAX_SEQ_LEN, **engine):
    return PyTorchSpec(
        model=ModelConfig(model=str(model)),
        engine=PyTorchConfig(**{"engine": "pytorch", "device": "cpu", **engine}),
        max_seq_len=max_seq_len,
        link_path="",
    )
