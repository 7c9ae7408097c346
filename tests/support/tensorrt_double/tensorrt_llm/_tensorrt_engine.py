from .llmapi.llm import LLM as TorchLLM
from .llmapi.llm_args import TrtLlmArgs


class LLM(TorchLLM):
    """Takes a folder whose config.json has, as `double_checkpoint`, the checkpoint that it stands for."""

    args_class = TrtLlmArgs
