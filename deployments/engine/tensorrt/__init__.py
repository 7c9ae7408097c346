"""The TensorRT-LLM backend.

    mpirun -> trtllm-llmapi-launch -+-> TensorRT-LLM's rank, which calls sampling/processor.py
                                    +-> __main__.py, once, beside rank 0

Importing `tensorrt_llm` joins MPI, so only `llm/client.py` does, and only `__main__.py` leads to it.
"""
