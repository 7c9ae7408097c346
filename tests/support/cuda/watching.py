"""What a GPU would notice of a step, observed on CPU tensors: waits, copies, and what a graph would keep."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from stopline.deployments.engine.pytorch.runtime.transfer import Download, TransferBuffer

aten = torch.ops.aten
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


def _waits(operator, arguments):
    """A value or a shape comes back from the device, or a tensor is made from the host's data."""
    if operator in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if operator == aten.lift_fresh.default:
        return arguments[0].ndim > 0
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


class Watcher(TorchDispatchMode):
    """`counts` has the uploads, the reads, and by name any other operation that would make the host wait."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self._is_paused = False

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if not self._is_paused:
            if _waits(operator, arguments):
                self.counts[str(operator)] += 1
            self.note(operator, arguments, options or {}, result)
        return result

    def note(self, operator, arguments, options, result):
        pass

    def launch(self, run, *arguments, **options):
        return self._call(None, run, *arguments, **options)

    @contextmanager
    def watching(self):
        calls = [
            (InterpretedFunction, "run", self.launch),
            (TransferBuffer, "fill", partial(self._call, "uploads")),
            (Download, "wait", partial(self._call, "reads")),
            *((torch.Tensor, name, partial(self._call, name)) for name in ("tolist", "numpy", "cpu")),
        ]
        with ExitStack() as stack:
            for owner, name, wrapper in calls:
                stack.enter_context(mock.patch.object(owner, name, _wrap(wrapper, getattr(owner, name))))
            yield stack.enter_context(self)

    def _call(self, name, method, *arguments, **options):
        was_paused, self._is_paused = self._is_paused, True
        if name and not was_paused:
            self.counts[name] += 1
        try:
            return method(*arguments, **options)
        finally:
            self._is_paused = was_paused


def _wrap(wrapper, method):
    return lambda *arguments, **options: wrapper(method, *arguments, **options)


class _Tape(Watcher):
    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, operator, *parts):
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append(partial(_repeat, operator, *tree_map_only(torch.Tensor, aten.alias, parts)))

    def launch(self, run, kernel, *arguments, **options):
        self.calls.append(lambda: kernel.run(*arguments, **options))


def _repeat(operator, arguments, options, result):
    for kept, fresh in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True):
        kept.copy_(fresh)


class TapeRecorder:
    """Like a CUDA graph, it repeats operators and kernels on the same memory, and none of the Python."""

    _is_warm = False

    def rehearse(self, run):
        if not self._is_warm:  # once is enough, with nothing to compile
            run()
        self._is_warm = True

    def record(self, run):
        with _Tape().watching() as tape:
            run()
        if tape.counts:
            raise RuntimeError(f"not permitted while capturing: {', '.join(tape.counts)}")
        return lambda: [call() for call in tape.calls]
