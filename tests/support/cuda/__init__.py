"""The Triton path's tests run on a GPU if there is one, and else on CPU tensors under the interpreter."""

import dataclasses
import functools

import pytest
import torch

triton = pytest.importorskip("triton")

DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
ON_GPU = DEVICE.type == "cuda"
# The interpreter's matrix product is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU

if not ON_GPU:
    from triton.runtime import interpreter

    # Half of its time goes to working out overflows, which it then does not report.
    _builder = interpreter.interpreter_builder
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
    # A third goes to patching the language anew at each call, which only a compiler would need undone.
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda scope: None
