"""What differs between the versions of TensorRT-LLM. `llm/warm_up.py` finds by trial what it safely can."""

from packaging.version import Version

from stopline.deployments.messages.errors import StartupError


class Release:
    def __init__(self, version: str) -> None:
        parsed = Version(version)
        if not (1, 2, 1) <= parsed.release < (1, 4):
            raise StartupError(f"TensorRT-LLM {version} is not supported: install 1.2.1 or a 1.3 release")
        is_1_3 = parsed.release >= (1, 3)
        self.version = version
        self.runs_prebuilt_engines = not is_1_3
        self.cuts_paused_requests = not is_1_3  # to 2,048 tokens
        self.repeats_logprobs = not is_1_3  # each response carries all of its call's so far
        self.pauses_under_any_policy = is_1_3  # with a cache manager that it chooses inside the ranks
        self.has_lora_in_graphs = self.has_lora_in_speculation = is_1_3
        self.shares_request_ids = self.overlaps_context_requests = is_1_3  # in separate prefill
        self.sizes_transfer_buffers = is_1_3
        self.knows_hybrid_models = is_1_3  # which cannot reuse blocks
        self.frees_adapters_from_gpu = parsed >= Version("1.3.0rc15")
        # Before, a bias beside a request without one ends the engine.
        self.biases_any_row = parsed >= Version("1.3.0rc29")
