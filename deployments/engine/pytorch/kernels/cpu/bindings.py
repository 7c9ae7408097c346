"""The compiled kernels' functions, and mirrors of their structs."""

import ctypes
from ctypes import Structure, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

# Where a layer's matrices begin among its `NUM_MATRICES`.
QKV, OUTPUT, GATE_UP, DOWN, NUM_MATRICES = 0, 3, 4, 6, 7
EXPERT_PARTS = 2
ACTIVATIONS = {"silu": 0, "swish": 0, "gelu_pytorch_tanh": 1, "gelu_new": 1}  # by transformers' names


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Codes(Structure):
    _fields_ = _fields(
        (c_void_p, "words scales zeros order"),
        (c_int, "kind num_inputs num_words num_groups group_size"),
    )


class Matrix(Structure):
    _fields_ = _fields(
        (c_void_p, "panels bias"),
        (c_int, "format num_outputs num_inputs"),
        (ctypes.POINTER(Codes), "codes"),
    )


class Rows(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride"), (c_void_p, "groups"), (c_int, "format"))


class LowRank(Structure):
    _fields_ = _fields((c_void_p, "down"), (Matrix, "up"))


class Run(Structure):
    _fields_ = _fields((ctypes.POINTER(LowRank), "adapter"), (c_int, "first_row num_rows"))


class Updates(Structure):
    _fields_ = _fields(
        (ctypes.POINTER(Run), "runs"),
        (c_int, "num_runs max_rank"),
        (Rows, "reduced"),
        (ctypes.POINTER(Run), "logit_runs"),
        (c_int, "num_logit_runs"),
    )


class TokenBatch(Structure):
    _fields_ = _fields(
        (ctypes.POINTER(c_int), "token_ids"),
        (c_void_p, "positions tables blocks logit_rows tiles splits parts"),
        (c_int, "num_tokens num_logits num_tiles num_splits"),
    )


class Attention(Structure):
    _fields_ = _fields(
        (c_void_p, "blocks"),
        (c_int, "format num_heads num_kv_heads head_size window"),
        (c_float, "scale softcap"),
    )


class Mixture(Structure):
    _fields_ = _fields(
        (Matrix, "router"),
        (ctypes.POINTER(Matrix), "ups downs"),
        (c_int, "first_expert num_experts top_k normalizes num_runs"),
    )


class ExpertChoice(Structure):
    _fields_ = _fields((c_int, "expert row"), (c_float, "weight"))


class ExpertRows(Structure):
    _fields_ = _fields((c_int, "expert first_row num_rows"))


class Routing(Structure):
    _fields_ = _fields(
        (Rows, "scores inputs gate_up activated outputs"),
        (ctypes.POINTER(ExpertChoice), "choices"),
        (ctypes.POINTER(ExpertRows), "runs"),
    )


class Layer(Structure):
    _fields_ = _fields(
        (Matrix * NUM_MATRICES, "matrices"),
        (c_void_p, "before_attention after_attention before_mlp after_mlp query_norm key_norm"),
        (Attention, "attention"),
        (ctypes.POINTER(Mixture), "mixture"),
        (c_int, "rotary batch"),
    )


SumUpdate = ctypes.CFUNCTYPE(None, c_int)


class Stack(Structure):
    _fields_ = _fields(
        (ctypes.POINTER(Layer), "layers"),
        (c_void_p, "final_norm rotaries"),
        (Matrix, "embedding head"),
        (c_int, "num_layers first_token_id activation num_rotaries rotary_size interleaves_rotary"),
        (c_float, "embedding_scale epsilon"),
        (SumUpdate, "sum_update"),
    )


class Activations(Structure):
    _fields_ = _fields(
        (Rows, "residual normed qkv attended gate_up activated update logits turns"),
        (c_void_p, "addends"),
        (Routing, "routing"),
    )


class DrawRule(Structure):
    _fields_ = _fields((c_float, "scale top_k top_p min_p"), (c_void_p, "noise"))


class Library:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name  # of the instruction set
        library = ctypes.CDLL(str(path))

        def function(name: str, *arguments: Any, result: Any = None) -> Any:
            types = [ctypes.POINTER(kind) if issubclass(kind, Structure) else kind for kind in arguments]
            return ctypes.CFUNCTYPE(result, *types)((name, library))

        def constant(name: str) -> int:
            return c_int.in_dll(library, name).value

        self.panel_size, self.tile_queries = constant("panel_size"), constant("tile_queries")
        self.span_size, self.softmax_bytes = constant("span_size"), constant("softmax_bytes")
        self.has_bfloat16 = bool(constant("has_bfloat16"))  # or else its dot products are emulated, slowly
        self.packed_bytes = function("packed_bytes", Matrix, result=c_size_t)
        self.pack = function("pack", Matrix, Rows, c_int, c_int)
        self.unpack_row = function("unpack_row", Matrix, c_int, c_void_p)
        self.linear = function("linear", Matrix, Rows, c_int, Rows)
        self.linears = function("linears", Matrix, ExpertRows, c_int, Rows, c_int, Rows)
        self.draw = function("draw", Rows, c_int, c_int, DrawRule, Rows, c_int, c_void_p)
        self.attend = function("attend", Attention, TokenBatch, Rows, Rows)
        self.forward = function("forward", Stack, TokenBatch, Activations, Updates)
