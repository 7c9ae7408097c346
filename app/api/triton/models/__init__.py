"""The models of Triton's TensorRT-LLM backend, whichever transport calls them."""
