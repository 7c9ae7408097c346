"""Whether a group takes the Triton path. Imports no Triton unless it may."""

import logging

import torch

from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.messages.errors import StartupError, one_line

logger = logging.getLogger(__name__)


def takes_triton_path(context: RankContext) -> bool:
    """Every rank calls this, and gets the same answer."""
    if context.device.type == "cpu" and context.spec.engine.gpu_path != "triton":
        return False
    obstacle = next(filter(None, context.ranks.exchange(find_obstacle(context))), None)
    if obstacle is not None:
        give_way(context, obstacle)
    return obstacle is None


def give_way(context: RankContext, obstacle: str) -> None:
    """Says why the group takes the plain path, or raises `StartupError` if a setting rules that out."""
    engine = context.spec.engine
    if engine.gpu_path == "triton":
        raise StartupError(f"gpu_path=triton cannot be honoured, since {obstacle}: remove it.")
    if engine.kv_cache_dtype == "fp8":
        raise StartupError(
            f"kv_cache_dtype={engine.kv_cache_dtype} needs the Triton path, but {obstacle}: remove it."
        )
    if engine.gpu_path == "auto" and context.ranks.rank == 0:
        logger.warning("The engine takes the plain path, which is far slower, since %s.", obstacle)


def find_obstacle(context: RankContext) -> str | None:
    """Why this rank must take the plain path, if it must."""
    if context.spec.engine.gpu_path == "plain":
        return "gpu_path=plain is set"
    if context.spec.engine.kv_cache_dtype == "float16":
        return "kv_cache_dtype=float16 is set"
    if context.device.type == "cuda" and torch.cuda.get_device_capability(context.device) < (8, 0):
        return "the GPU's compute capability is below 8.0"
    try:
        import triton

        if context.device.type == "cpu":
            return None if triton.knobs.runtime.interpret else "a CPU needs TRITON_INTERPRET=1 for it"
        triton.runtime.driver.active.get_current_target()  # it builds its driver with the node's C compiler
    except Exception as error:
        return f"Triton does not start ({type(error).__name__}: {one_line(error)})"
    return None
