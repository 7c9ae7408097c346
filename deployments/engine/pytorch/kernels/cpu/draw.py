"""Draws tokens in one native call, for a fraction of what torch's many passes over the logits cost."""

import math
from collections.abc import Sequence
from ctypes import c_int

import torch
from torch import Tensor

from stopline.deployments.engine.logits.draw import GROUP_SIZE, find_scale, is_random, make_noise
from stopline.deployments.engine.pytorch.kernels.cpu.bindings import DrawRule, Library
from stopline.deployments.engine.pytorch.kernels.cpu.linear import RowBuffer
from stopline.deployments.messages import Sampling


class NativeDraw:
    """A `Draw`. With a seed it gives the tokens that `logits.draw` does, but for rounding."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._num_threads = torch.get_num_threads()
        self._room = RowBuffer(torch.empty(0, 0))
        self._num_groups = 0

    def __call__(self, logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int]:
        num_rows, vocab_size = logits.shape
        num_groups = math.ceil(vocab_size / GROUP_SIZE)
        if num_groups > self._num_groups:
            self._room = RowBuffer(torch.empty(self._num_threads, 4 * num_groups * GROUP_SIZE))
            self._num_groups = num_groups
        rules, token_ids = (DrawRule * num_rows)(), (c_int * num_rows)()
        if rows := [row for row, sampling in enumerate(samplings) if is_random(sampling)]:
            noise = make_noise([samplings[row] for row in rows], [positions[row] for row in rows], num_groups)
            first, stride = noise.ctypes.data, noise.strides[0]
            for index, row in enumerate(rows):
                each = samplings[row]
                scale, top_k = find_scale(each) * math.log(2), min(each.top_k or vocab_size, vocab_size)
                rules[row] = DrawRule(scale, top_k, each.top_p, each.min_p, first + index * stride)
        given = RowBuffer(logits.contiguous())
        self._library.draw(
            given.rows, num_rows, vocab_size, rules, self._room.rows, self._num_threads, token_ids
        )
        return token_ids[:]
