"""Compiles the kernels for a GPU that is not there. Run it without `TRITON_INTERPRET`.

The real launch code is called with a stand-in for the driver, so each kernel is specialized as on a GPU.

python -m tests.support.cuda.compiling [--all]
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer, Scoring
from stopline.deployments.engine.pytorch.kernels.cuda import attention, experts, layers, pages, sampling
from stopline.deployments.engine.pytorch.quantized.gpu import GpuProduct
from stopline.deployments.engine.pytorch.quantized.matrix import CodeType, QuantizedMatrix
from stopline.deployments.messages import Sampling

CAPABILITIES = (80, 90)
_SINKS = torch.zeros(128)
LAYERS = {
    "llama": AttentionLayer(32, 8, 128, 128, Scoring(0.1, None, None)),
    "every option": AttentionLayer(2, 1, 24, 16, Scoring(0.1, 9, 30.0, True), _SINKS),
    "small": AttentionLayer(1, 1, 16, 16, Scoring(0.1, None, None)),
    "gemma": AttentionLayer(16, 8, 256, 256, Scoring(0.1, 4096, 50.0)),
    "gpt-oss": AttentionLayer(64, 8, 64, 64, Scoring(0.1, 128, None), _SINKS),
    "phi": AttentionLayer(32, 32, 96, 96, Scoring(0.1, None, None)),
    "deepseek": AttentionLayer(128, 1, 576, 512, Scoring(0.1, None, None), None, True),
}


def launch_attention(layer, dtype, fp8, kinds=("write", "whole", "turn", "split", "decode")):
    shape = (layer.num_kv_heads, layer.key_size, layer.value_size)
    cache = pages.Pages.allocate(layer, 1, torch.uint8 if fp8 else dtype, torch.device("cpu"))
    query, output = (torch.zeros(2, layer.num_heads, size, dtype=dtype) for size in shape[1:])
    key, value = (torch.zeros(2, shape[0], size, dtype=dtype) for size in shape[1:])
    integers = torch.zeros(2, 4, dtype=torch.int32)
    spans = attention.Spans(integers, integers, 1)
    long = attention.Spans(integers, integers, 128, is_long=True)
    launches = {
        "write": lambda: pages.write(cache, key, value, integers),
        "whole": lambda: attention.attend_whole(layer, cache, long, query, output),
        "turn": lambda: attention.attend_split(layer, cache, long, query, output),
        "split": lambda: attention.attend_split(layer, cache, spans, query, output),
        "decode": lambda: attention.attend_split(layer, cache, spans, query, output, (key, value)),
    }
    for kind in kinds:
        launches[kind]()


def launch_layers(dtype, token_counts):
    for count in token_counts:
        weights, routing = torch.zeros(8, 256, 512, dtype=dtype), experts.route(torch.zeros(count, 2), 8)
        experts.multiply(torch.zeros(count, 512, dtype=dtype), weights, weights[:, :, 0], routing)
    layers.rms_norm(torch.zeros(2, 4096, dtype=dtype), torch.zeros(4096, dtype=dtype), 1e-5, 0.0)
    query, table = torch.zeros(1, 32, 2, 128, dtype=dtype), torch.zeros(1, 2, 128, dtype=dtype)
    layers.rotate(query, query[:, :8], table, table)


def launch_packed(dtype, kinds, count):
    """As a linear layer for integers, and as experts for floats."""
    for kind in kinds:
        scales, is_linear = torch.ones(256, 4), kind <= CodeType.UINT8
        codes, groups = torch.zeros(256, 512, dtype=torch.uint8), torch.arange(512) // 128
        matrix, x = (
            QuantizedMatrix(kind, codes, scales, scales if is_linear else None, groups).pack(),
            torch.zeros(count, 512, dtype=dtype),
        )
        if is_linear:
            GpuProduct(x.device, matrix)(x)
        else:
            GpuProduct(x.device, *[matrix] * 8)(
                x, x.new_zeros(8, 256), experts.route(torch.zeros(count, 2), 8)
            )


def launch_sampling(vocab_size):
    logits = torch.zeros(1, vocab_size)
    sampling.edit(logits, [*map(torch.from_numpy, sampling.pack_edits({0: Edits(vocab_size)}))])
    packed = [
        torch.from_numpy(np.array(each)) for each in sampling.pack_draws([0], [Sampling()], [0], vocab_size)
    ]
    sampling.draw(logits, packed, torch.zeros(1, dtype=torch.int32))


def list_launches(is_thorough):
    """CI has time for each kernel once, and for attention both split and whole, with and without options."""
    if not is_thorough:
        yield "decode", lambda: launch_attention(LAYERS["small"], torch.bfloat16, False, ["decode"])
        options = LAYERS["every option"]
        yield "prompt", lambda: launch_attention(options, torch.float16, True, ["write", "whole"])
        yield "layers", lambda: launch_layers(torch.bfloat16, [1])
        yield "sampling", lambda: launch_sampling(500)
        return
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for name, layer in LAYERS.items():
            for fp8 in (False, True):
                if dtype == torch.bfloat16 or name == "llama":
                    yield (
                        f"{name}, {dtype}{', fp8' * fp8}",
                        lambda a=(layer, dtype, fp8): launch_attention(*a),
                    )
        yield f"layers, {dtype}", lambda dtype=dtype: launch_layers(dtype, [1, 512])
        for count in (1, 512):
            yield f"quantized, {dtype}", lambda a=(dtype, CodeType, count): launch_packed(*a)
    yield "sampling", lambda: launch_sampling(128256)


def compile_all(is_thorough):
    """Yields the capability, the case and the compiled kernel."""
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda kernel, *a, **options: compiled.append(
        run(kernel, *a, **options | {"warmup": True})
    )
    for capability in CAPABILITIES:
        driver = SimpleNamespace(
            get_current_device=lambda capability=capability: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        for case, launch in list_launches(is_thorough):
            launch()
            yield from ((capability, case, kernel) for kernel in compiled)
            compiled.clear()


if __name__ == "__main__":
    for capability, case, kernel in compile_all("--all" in sys.argv):
        sizes = {"shared_bytes": kernel.metadata.shared, "binary_bytes": len(kernel.asm["cubin"])}
        print(
            json.dumps({"capability": capability, "case": case, "kernel": kernel.name, **sizes}), flush=True
        )
