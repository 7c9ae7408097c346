import os

from .llmapi.llm import LLM
from .sampling_params import SamplingParams
from .version import __version__

__all__ = ["LLM", "SamplingParams", "__version__"]

if "TLLM_SPAWN_PROXY_PROCESS" in os.environ:  # under the launcher, whose task starts an MPI of its own
    from mpi4py import MPI

    MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)  # so importing on only some ranks blocks
