"""The model on a GPU: steps that are queued without waiting, on Triton kernels and CUDA graphs."""
