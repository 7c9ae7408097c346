"""The general model: any of transformers' causal LMs, behind its attention interface."""
