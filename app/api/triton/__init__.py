"""Triton's inference protocol, with the models of its TensorRT-LLM backend."""
