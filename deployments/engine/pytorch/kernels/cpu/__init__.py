"""CPU kernels in C, compiled for the machine on first use."""
