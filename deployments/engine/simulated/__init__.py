"""The real scheduler and block pool, over a model that only takes time. No weights, no GPU, no torch."""
