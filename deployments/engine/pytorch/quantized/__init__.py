"""Quantized checkpoints, whose weights stay packed from their files to the kernels."""
