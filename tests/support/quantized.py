"""Tiny quantized checkpoints in each tool's layout, with the logits of the floats that they stand for.

compressed-tensors writes its own, and transformers' reader says what gpt-oss's bytes mean. AutoAWQ and
AutoGPTQ do not run beside transformers 5, so their words are filled here, one bit at a time.
"""

import json
import re
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from stopline.deployments.engine.pytorch.quantized.matrix import CodeType, QuantizedMatrix
from tests.support.tiny_models import MAX_SEQ_LEN, VOCAB_SIZE, predict_steps, save_model

# Two ranks split the MLP's 96 inputs in the middle of a group.
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
_MODELS = {
    "llama": _HEADS,
    "qwen2": _HEADS,
    "phi3": {},
    "gpt2": {"n_inner": 96},
    "mixtral": {**_HEADS, "num_local_experts": 3},
    "qwen3_moe": {**_HEADS, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "gpt_oss": {**_HEADS, "num_local_experts": 3, "num_experts_per_tok": 2},
}
_MATRIX = re.compile(r"(.*(_proj|\.w\d|\.c_attn|\.c_fc))\.weight|(.*experts\.\w+_proj)")


def _words(values, num_bits):
    """Each row's integers end to end, lowest bit first."""
    bits = (values.numpy().astype(np.int64)[..., None] >> np.arange(num_bits)) & 1
    packed = np.packbits(bits.reshape(len(values), -1).astype(np.uint8), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view("<i4"))


def _integers(weight, num_bits, groups):
    """Random codes, `[inputs, outputs]`. A zero takes every value, the least and the greatest too."""
    codes = torch.randint(2**num_bits, weight.T.shape)
    zeros = torch.randint(2**num_bits, (int(groups.max()) + 1, len(weight)))
    scales = ((torch.rand(zeros.shape) + 1) / 2**num_bits / 5).half()
    return codes, zeros, scales, ((codes - zeros[groups]) * scales.float()[groups]).T


def awq(weight):
    codes, zeros, scales, meant = _integers(weight, 4, torch.arange(weight.shape[1]) // 32)
    qweight, qzeros = (
        _words(each.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
        for each in (codes, zeros)
    )
    return {".qweight": qweight, ".qzeros": qzeros, ".scales": scales}, meant


def gptq(weight, num_bits=4, size=32, is_shuffled=False, offset=1):
    groups = (torch.randperm if is_shuffled else torch.arange)(weight.shape[1]) // size
    codes, zeros, scales, meant = _integers(weight, num_bits, groups)
    words = {".qweight": _words(codes.T, num_bits).T, ".qzeros": _words(zeros - offset, num_bits)}
    return {**words, ".scales": scales, ".g_idx": groups.int()}, meant


def fp8(weight, name, block):
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    scales = torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) + 0.5
    spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)  # many are subnormal
    stored = scales.reshape(()) if block == (None, None) else scales
    return {".weight": codes, name: stored, ".input_scale": torch.ones(())}, codes.float() * spread


def mxfp4(weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if weight.ndim == 2:
        return {".weight": weight.bfloat16()}, weight
    count, num_inputs, num_outputs = weight.shape
    blocks = torch.randint(256, (count, num_outputs, num_inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(
        blocks, scales, dtype=torch.float32
    )


def compressed(weight, form, options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize

    args = QuantizationArgs(**options)
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    grid = (1,) if args.strategy == "tensor" else (len(weight) // height, weight.shape[1] // width)
    steps = 2**args.num_bits if args.type == "int" else 16
    state = {"weight": weight, "weight_scale": 2.0 ** torch.randint(-1, 2, grid) / steps}
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-3, 4, grid, dtype=torch.int8)
    if args.strategy == "tensor_group":
        state |= {"weight_scale": state["weight_scale"] * 4, "weight_global_scale": torch.tensor([4.0])}
    meant = fake_quantize(
        weight,
        state["weight_scale"],
        state.get("weight_zero_point"),
        args,
        global_scale=state.get("weight_global_scale"),
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    stored = BaseCompressor.get_value_from_registry(form).compress(state, scheme)
    return {f".{name}": tensor for name, tensor in stored.items()}, meant


def _compressed(model_type, form, **options):
    groups = {"group_0": {"targets": ["Linear"], "weights": options}}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    config |= {"ignore": ["lm_head"], "quantization_status": "compressed"}
    return model_type, config, partial(compressed, form=form, options=options)


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_FP4 = {"type": "float", "num_bits": 4}
CASES = {
    "fp8-tensor": ("llama", {"quant_method": "fp8"}, partial(fp8, name=".weight_scale", block=(None, None))),
    "fp8-channel": (
        "phi3",
        {"quant_method": "fbgemm_fp8"},
        partial(fp8, name=".weight_scale", block=(1, None)),
    ),
    "fp8-block": (
        "qwen3_moe",
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 64]},
        partial(fp8, name=".weight_scale_inv", block=(64, 64)),
    ),
    "awq": ("qwen2", {"quant_method": "awq", "bits": 4, "version": "GEMM"}, awq),
    "awq-experts": ("qwen3_moe", {"quant_method": "awq", "bits": 4}, awq),
    "gptq-act-order": ("mixtral", _GPTQ | {"desc_act": True}, partial(gptq, is_shuffled=True)),
    "gptq-3-bits": ("gpt2", _GPTQ | {"bits": 3}, partial(gptq, num_bits=3)),
    "gptq-v2": (
        "llama",
        _GPTQ | {"bits": 8, "group_size": 64, "checkpoint_format": "gptq_v2"},
        partial(gptq, num_bits=8, size=64, offset=0),
    ),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4),
    "w4a16": _compressed("mixtral", "pack-quantized", num_bits=4, group_size=32),
    "w4a16-lopsided": _compressed("llama", "pack-quantized", num_bits=4, group_size=16, symmetric=False),
    "w8a8": _compressed("llama", "int-quantized", strategy="channel", symmetric=False),
    "float-block": _compressed(
        "llama", "float-quantized", type="float", strategy="block", block_structure=[16, 32]
    ),
    "float-tensor": _compressed("llama", "float-quantized", type="float"),
    "mxfp4-linear": _compressed("llama", "mxfp4-pack-quantized", **_FP4, group_size=32),
    "nvfp4": _compressed("llama", "nvfp4-pack-quantized", **_FP4, group_size=16, strategy="tensor_group"),
}


@torch.no_grad()
def save_quantized(case, folder):
    """Returns transformers' float32 logits for `run_steps`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, description, quantize = CASES[case]
    ids = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(
        model_type, max_position_embeddings=MAX_SEQ_LEN, **ids, **_SIZES, **_MODELS[model_type]
    )
    save_model(AutoModelForCausalLM.from_config(config), folder, torch.bfloat16)
    torch.manual_seed(0)
    stored, meant = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if match := _MATRIX.fullmatch(name):
            turn = torch.t if model_type == "gpt2" else torch.clone
            parts, floats = quantize(turn(tensor.float()))
            stored |= {(match[1] or name) + ending: part.contiguous() for ending, part in parts.items()}
            meant[name] = turn(floats).contiguous()
        else:
            stored[name] = meant[name] = tensor.clone()
    reference = AutoModelForCausalLM.from_config(config)
    reference = type(reference).from_pretrained(
        None, config=config, state_dict=meant, dtype=torch.float32, attn_implementation="eager"
    )
    save_file(stored, folder / "model.safetensors")
    describe(folder, description)
    return torch.cat([logits for _, logits in predict_steps(reference)])


def random_matrix(kind, num_outputs, groups):
    torch.manual_seed(0)
    codes = torch.randint(2**kind.num_bits, (num_outputs, len(groups)), dtype=torch.uint8)
    if kind == CodeType.E4M3:
        codes[codes & 127 == 127] = 0  # not a number
    scales = torch.rand(num_outputs, int(groups.max()) + 1) / 2**kind.num_bits
    zeros = torch.randint(2**kind.num_bits, scales.shape).float() if kind <= CodeType.UINT8 else None
    return QuantizedMatrix(kind, codes, scales, zeros, groups)


def describe(folder, description):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": description}))
