"""Finds each format's matrices among a checkpoint's tensors, and reads them as `QuantizedMatrix`."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.network.checkpoint import LazyTensor
from stopline.deployments.engine.pytorch.quantized.matrix import CodeType, QuantizedMatrix
from stopline.deployments.engine.pytorch.quantized.tensor import MatrixStack
from stopline.deployments.engine.pytorch.support.scheme import Scheme
from stopline.deployments.messages.errors import one_line

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's outputs
# Activations and the KV cache are not quantized here, so their scales have no use.
_UNUSED = re.compile(
    r"[._]((input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)|input_scale_ub)$"
)
# A model that loaded without one of these would be wrong.
_LEFT_OVER = re.compile(
    r"[._](qweight|scales|scale_inv|pre_quant_scale|weight_packed|weight_scale\w*|blocks)$"
)


class StoredMatrix(NamedTuple):
    stack: MatrixStack
    num_bits: float  # for each weight once it is packed, with its share of the scales


class MatrixFinder:
    """Takes the quantized matrices' tensors out of `rest`. Raises `StartupError` for any that do not fit."""

    def __init__(self, scheme: Scheme, tensors: Mapping[str, LazyTensor]) -> None:
        self.rest = {name: tensor for name, tensor in tensors.items() if not _UNUSED.search(name)}
        self._scheme = scheme
        self._block = scheme.options.get("weight_block_size")
        if scheme.method == "compressed-tensors":
            self._block, self._widths = _read_compressed_config(scheme)

    def find(self) -> dict[str, StoredMatrix]:
        """By the name that each would have in a checkpoint of floats."""
        found = dict(self._find())
        for name, tensor in self.rest.items():
            is_float = tensor.dtype.is_floating_point
            is_codes = tensor.dtype.itemsize == 1 if is_float else name.endswith("weight")
            if is_codes or _LEFT_OVER.search(name):
                raise self._scheme.refusal(f"the tensor {name} of {_show(tensor)}")
        return found

    def _find(self) -> Iterator[tuple[str, StoredMatrix]]:
        method = self._scheme.method
        for name, tensor in list(self.rest.items()):
            module = name.rpartition(".")[0]
            if name.endswith(".qweight") and method in ("awq", "gptq"):
                yield f"{module}.weight", self._awq(module) if method == "awq" else self._gptq(module)
            elif name.endswith(".weight_packed") and method == "compressed-tensors":
                is_integer = tensor.dtype == torch.int32
                yield f"{module}.weight", self._packed(module) if is_integer else self._fp4(module)
            elif name.endswith("_blocks") and method == "mxfp4":
                yield name.removesuffix("_blocks"), self._mxfp4(name.removesuffix("_blocks"))
            elif tensor.dtype in (torch.float8_e4m3fn, torch.int8) and len(tensor.shape) > 1:
                scales = (f"{name}_scale_inv", f"{name}_scale")
                if scale := next((each for each in scales if each in self.rest), None):
                    yield name, self._bytes(name, scale)

    def _take(self, name: str, *shape: int | None, dtype: torch.dtype | None = None) -> LazyTensor:
        """None in `shape` stands for any size."""
        if (tensor := self.rest.pop(name, None)) is None:
            raise self._scheme.refusal(f"no tensor {name}")
        sizes = zip(shape, tensor.shape, strict=False)
        fits = not shape or (len(shape) == len(tensor.shape) and all(a in (None, b) for a, b in sizes))
        if not fits or dtype not in (None, tensor.dtype):
            raise self._scheme.refusal(f"the tensor {name} of {_show(tensor)}")
        return tensor

    def _group_size(self, name: str, num_inputs: int, num_groups: int, said: int | None = None) -> int:
        """`said` settles it where the last group is short."""
        size = said if said and math.ceil(num_inputs / said) == num_groups else num_inputs / num_groups
        if size != int(size):
            raise self._scheme.refusal(f"{num_groups} scales for {num_inputs} values of {name}")
        return int(size)

    def _read_groups(self, name: str, stored: LazyTensor, num_groups: int) -> Tensor:
        groups = stored.read().long()
        if groups.min() < 0 or groups.max() >= num_groups:
            raise self._scheme.refusal(f"groups in {name} that have no scales")
        return groups

    def _awq(self, module: str) -> StoredMatrix:
        scales = self._take(f"{module}.scales", None, None)
        num_groups, num_outputs = scales.shape
        words = self._take(f"{module}.qweight", None, num_outputs // 8, dtype=torch.int32)
        zeros = self._take(f"{module}.qzeros", num_groups, num_outputs // 8, dtype=torch.int32)
        size = self._group_size(module, words.shape[0], num_groups)

        def unpack(stored: LazyTensor) -> Tensor:
            return (
                _nibbles(stored.read().view(torch.uint8)).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
            )

        def read() -> QuantizedMatrix:
            groups = _in_order(words.shape[0], size)
            return QuantizedMatrix(
                CodeType.UINT4, unpack(words), scales.read().T.float(), unpack(zeros).float(), groups
            )

        return _matrix(read, num_outputs, words.shape[0], 4 + 64 / size)

    def _gptq(self, module: str) -> StoredMatrix:
        """The width is read from the shapes, since `dynamic` may give each layer its own."""
        options, scales = self._scheme.options, self._take(f"{module}.scales", None, None)
        num_groups, num_outputs = scales.shape
        words = self._take(f"{module}.qweight", None, num_outputs, dtype=torch.int32)
        zeros = self._take(f"{module}.qzeros", num_groups, None, dtype=torch.int32)
        num_bits = zeros.shape[1] * 32 // num_outputs
        if num_bits not in (2, 3, 4, 8):
            raise self._scheme.refusal(f"{num_bits} bits in {module}")
        num_inputs = words.shape[0] * 32 // num_bits
        if f"{module}.g_idx" in self.rest:
            order = self._take(f"{module}.g_idx", num_inputs)
            read_groups = partial(self._read_groups, f"{module}.g_idx", order, num_groups)
        elif options.get("desc_act"):
            raise self._scheme.refusal(f"desc_act and no tensor {module}.g_idx")
        else:
            size = self._group_size(module, num_inputs, num_groups, options.get("group_size"))
            read_groups = partial(_in_order, num_inputs, size)
        is_v2 = "gptq_v2" in (options.get("checkpoint_format"), options.get("format"))

        def read() -> QuantizedMatrix:
            # The first version stores each zero less one.
            points = (_unpack(zeros.read(), num_bits, num_outputs) + (not is_v2)) & (2**num_bits - 1)
            codes, groups = _unpack(words.read().T, num_bits, num_inputs), read_groups()
            return QuantizedMatrix(
                _integers(num_bits), codes, scales.read().T.float(), points.T.float(), groups
            )

        return _matrix(
            read, num_outputs, num_inputs, _integers(num_bits).num_bits + 64 * num_groups / num_inputs
        )

    def _packed(self, module: str) -> StoredMatrix:
        """compressed-tensors' integers in 32-bit words."""
        num_outputs, num_inputs = self._take(f"{module}.weight_shape", 2).read().tolist()
        words = self._take(f"{module}.weight_packed", num_outputs, None)
        widths = [bits for bits in self._widths if math.ceil(num_inputs * bits / 32) == words.shape[1]]
        if len(widths) != 1:
            raise self._scheme.refusal(f"{words.shape[1]} words for {num_inputs} values of {module}")
        (num_bits,) = widths

        def read_zeros(zeros: Tensor) -> Tensor:
            if zeros.dtype == torch.int32:
                return _unpack(zeros.T, num_bits, num_outputs).T.float()
            return zeros.float() + 2 ** (num_bits - 1)

        return self._scaled(
            f"{module}.weight",
            f"{module}.weight_scale",
            _integers(num_bits),
            (num_outputs, num_inputs),
            lambda: _unpack(words.read(), num_bits, num_inputs),
            read_zeros,
        )

    def _fp4(self, module: str) -> StoredMatrix:
        """compressed-tensors' MXFP4 and NVFP4."""
        pairs = self._take(f"{module}.weight_packed", None, None, dtype=torch.uint8)
        shape = pairs.shape[0], pairs.shape[1] * 2
        name = f"{module}.weight"
        return self._scaled(name, f"{name}_scale", CodeType.E2M1, shape, lambda: _nibbles(pairs.read()))

    def _bytes(self, name: str, scale_name: str) -> StoredMatrix:
        stored = self._take(name)
        if stored.dtype == torch.int8:
            read = lambda: stored.read().view(torch.uint8) ^ 128  # noqa: E731
            return self._scaled(
                name, scale_name, CodeType.UINT8, stored.shape, read, lambda z: z.float() + 128
            )
        return self._scaled(
            name, scale_name, CodeType.E4M3, stored.shape, lambda: stored.read().view(torch.uint8)
        )

    def _scaled(
        self,
        name: str,
        scale_name: str,
        kind: CodeType,
        shape: tuple[int, ...],
        read_codes: Callable[[], Tensor],
        read_zeros: Callable[[Tensor], Tensor] | None = None,
    ) -> StoredMatrix:
        """With a scale for the tensor, or for each channel, group or block. It may be a stack of matrices."""
        *count, num_outputs, num_inputs = shape
        scales = self._take(scale_name)
        grid = (*scales.shape[len(count) :], 1, 1)[:2]
        if len(count) > 1 or scales.shape.numel() != math.prod((*count, *grid)):
            raise self._scheme.refusal(f"the tensor {scale_name} of {_show(scales)}")
        block = self._block or (None, None)
        if grid[0] == num_outputs:
            block = (1, block[1] if block[0] == 1 else None)
        height = self._group_size(name, num_outputs, grid[0], block[0])
        width = self._group_size(name, num_inputs, grid[1], block[1])
        zeros = self.rest.pop(f"{name}_zero_point", None)
        overall, order = self.rest.pop(f"{name}_global_scale", None), self.rest.pop(f"{name}_g_idx", None)
        if zeros and not read_zeros and zeros.read().float().any():
            raise self._scheme.refusal(f"zero points for the floats of {name}")

        def spread(values: Tensor, index: Any) -> Tensor:
            return values.reshape(*count, *grid)[index].repeat_interleave(height, 0)[:num_outputs]

        def read(index: Any = ...) -> QuantizedMatrix:
            factors, points = spread(_read_scales(scales), index), None
            if overall:
                factors = factors / overall.read().float()
            if read_zeros:
                stored = zeros.read() if zeros else torch.zeros(scales.shape, dtype=torch.int8)
                points = spread(read_zeros(stored), index)
            if order and order.read().max() >= 0:  # it is saved full of -1 where the order is the usual one
                groups = self._read_groups(f"{name}_g_idx", order, grid[1])
            else:
                groups = _in_order(num_inputs, width)
            return QuantizedMatrix(kind, read_codes()[index], factors, points, groups)

        return _matrix(
            read, num_outputs, num_inputs, kind.num_bits + (64 if read_zeros else 32) / width, *count
        )

    def _mxfp4(self, name: str) -> StoredMatrix:
        """gpt-oss's experts, which the model holds with their inputs first."""
        pairs = self._take(f"{name}_blocks", None, None, None, 16, dtype=torch.uint8)
        count, num_outputs, num_groups, _ = pairs.shape
        scales = self._take(f"{name}_scales", count, num_outputs, num_groups, dtype=torch.uint8)

        def read(index: int) -> QuantizedMatrix:
            codes, groups = _nibbles(pairs.read()[index].flatten(1)), _in_order(num_groups * 32, 32)
            return QuantizedMatrix(CodeType.E2M1, codes, _read_scales(scales, index), None, groups)

        stack, num_bits = _matrix(read, num_outputs, num_groups * 32, 5, count)
        return StoredMatrix(
            MatrixStack(stack.reads, stack.shape, is_single=False, is_transposed=True), num_bits
        )


def _read_compressed_config(scheme: Scheme) -> tuple[list[int] | None, set[int]]:
    """The size of the blocks, if scales are for blocks, and the codes' widths. The library checks them."""
    from compressed_tensors.quantization import QuantizationArgs

    blocks, widths = set(), set()
    for group in (scheme.options.get("config_groups") or {}).values():
        if not isinstance(group, dict) or not (weights := group.get("weights")):
            continue
        if (group.get("format") or scheme.options.get("format")) == "dense":
            raise scheme.refusal("format=dense, whose weights are not yet quantized")
        try:  # the library has dropped actorder=group, which `weight_g_idx` is enough to follow
            checked = QuantizationArgs.model_validate({**weights, "actorder": None})
        except ValueError as error:
            raise scheme.refusal(f"these weights: {one_line(error)}") from None
        if checked.type != "int" and (checked.type, checked.num_bits) not in (("float", 4), ("float", 8)):
            raise scheme.refusal(f"weights of type {checked.type} in {checked.num_bits} bits")
        widths.add(checked.num_bits)
        blocks.add(tuple(checked.block_structure or ()))
    if len(blocks := blocks - {()}) > 1:
        raise scheme.refusal("blocks of several sizes")
    return list(blocks.pop()) if blocks else None, widths


def _matrix(
    read: Callable[..., QuantizedMatrix], outputs: int, inputs: int, num_bits: float, count: int = 0
) -> StoredMatrix:
    """With a `count`, `read` takes a matrix's place in the stack."""
    reads = [partial(_as_list, read, index) for index in range(count)] or [partial(_as_list, read)]
    return StoredMatrix(MatrixStack(reads, (outputs, inputs), is_single=not count), num_bits)


def _as_list(read: Callable[..., QuantizedMatrix], *index: int) -> list[QuantizedMatrix]:
    return [read(*index)]


def _in_order(num_inputs: int, group_size: int) -> Tensor:
    return torch.arange(num_inputs) // group_size


def _integers(num_bits: int) -> CodeType:
    return CodeType.UINT4 if num_bits <= 4 else CodeType.UINT8


def _nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def _unpack(words: Tensor, num_bits: int, count: int) -> Tensor:
    """Each row's first `count` unsigned integers. GPTQ fills its words as compressed-tensors does."""
    from compressed_tensors.compressors import unpack_from_int32

    signed = unpack_from_int32(words.contiguous(), num_bits, torch.Size((len(words), count)))
    return signed.view(torch.uint8) + 2 ** (num_bits - 1)


def _read_scales(scales: LazyTensor, index: Any = ...) -> Tensor:
    """A plain byte is a power of two's exponent."""
    values = scales.read()[index].float()
    return torch.exp2(values - 127) if scales.dtype == torch.uint8 else values


def _show(tensor: LazyTensor) -> str:
    return f"shape {list(tensor.shape)} in {str(tensor.dtype).removeprefix('torch.')}"
