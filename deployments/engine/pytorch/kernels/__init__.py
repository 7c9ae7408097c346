"""The arithmetic that is not torch's: C for CPUs and Triton for GPUs."""
