"""Quantized checkpoints. `scheme` imports no torch; `checkpoint` is the door for the general model."""
