"""The backend of embedders and rerankers: one forward pass for each input, and no KV cache."""
