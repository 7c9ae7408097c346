"""CUDA graphs: a step's several hundred launches, recorded once for each padded shape and replayed as one."""

import logging
import warnings
from collections.abc import Callable, Mapping

import torch

from stopline.deployments.engine.pytorch.cache.layout import Shape
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks
from stopline.deployments.messages.errors import one_line

logger = logging.getLogger(__name__)

Run = Callable[[], None]

# Beyond this the arithmetic takes about as long as launching it, so padding would cost more than it saves.
_MAX_GRAPH_TOKENS = 512
_MIN_GRAPH_ROWS = 128
_MANY_SPANS = 128


def list_shapes(max_batch_size: int, max_batch_tokens: int, draft_tokens: int = 0) -> list[Shape]:
    """Decoding by batch size, then small steps of any kind by tokens. A step takes the first that fits."""
    most = min(max_batch_size, max_batch_tokens, _MAX_GRAPH_TOKENS)
    sizes = [size for size in (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, most, 32)) if size < most]
    most_tokens = min(max_batch_tokens, _MAX_GRAPH_TOKENS)
    counts = [count for count in (8, 16, 32, 64, 128, 192, 256, 384) if count < most_tokens]
    rows = max(max_batch_size * (1 + draft_tokens), _MIN_GRAPH_ROWS)
    shapes = [Shape.for_decoding(size) for size in [*sizes, most]]
    for count in [*counts, most_tokens]:
        shape = Shape.for_any(count, max_batch_size, rows)
        if shape.short_spans >= _MANY_SPANS:  # prompts beside single tokens, for a fraction of the programs
            shapes.append(shape._replace(width=1))
        shapes.append(shape)
    return shapes


class Recorder:
    """For the interpreter. There is nothing to record, but a step still gets only what a graph would keep."""

    def rehearse(self, run: Run) -> str | None:
        """Leaves it nothing to compile or connect. Returns why it cannot be recorded."""
        return None

    def record(self, run: Run) -> Run:
        """A function that repeats its work on the same memory."""
        return run


class CudaRecorder(Recorder):
    """Its graphs share their scratch memory. That is safe since they run in turn and keep nothing there."""

    def __init__(self) -> None:
        # Its own: when a graph dies, torch frees the cuBLAS workspace that all graphs of its stream use.
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def rehearse(self, run: Run) -> str | None:
        # On the stream of the capture, because cuBLAS makes a workspace for each stream that it meets.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as caught:
            run()
            # A wait would break a capture, and torch cannot undo all of a broken one. Raising here instead
            # of warning could leave the other ranks waiting in a sum.
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        waits = (each for each in caught if "called a synchronizing CUDA operation" in str(each.message))
        return next((f"{each.filename}:{each.lineno} waits for the GPU" for each in waits), None)

    def record(self, run: Run) -> Run:
        graph = torch.cuda.CUDAGraph()
        # `graph` does not restore the stream if the capture fails. NCCL's watchdog thread polls events,
        # which would end a capture in the default mode.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            run()
        return graph.replay


def capture(
    shapes: list[Shape], prepare: Callable[[Shape], Run], recorder: Recorder, ranks: Ranks
) -> Mapping[Shape, Run]:
    """A graph for every shape, or none on any rank: padding sets the size of the sums, so all must agree."""
    graphs = {}
    # Largest first, so that the others find room in its memory.
    for shape in sorted(shapes, reverse=True):
        run = prepare(shape)
        reason = next(filter(None, ranks.exchange(recorder.rehearse(run))), None)
        if reason is None:
            try:
                graphs[shape] = recorder.record(run)
            except Exception as error:  # recording runs nothing, so no other rank is waiting for this one
                reason = (
                    f"{type(error.__context__ or error).__name__}: {one_line(error.__context__ or error)}"
                )
            reason = next(filter(None, ranks.exchange(reason)), None)
        if reason is not None:
            logger.warning("Could not capture a CUDA graph, so every step runs eagerly: %s", reason)
            return {}
    return {shape: graphs[shape] for shape in shapes}
