"""The embedded engine: continuous batching over a tensor-parallel PyTorch model, on CPU or CUDA."""
