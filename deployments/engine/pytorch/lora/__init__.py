"""LoRA on the embedded engine: each rank holds its part of some adapters, and a chunk names one."""
