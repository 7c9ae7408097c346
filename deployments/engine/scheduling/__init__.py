"""Which tokens each step computes, and who holds the KV cache's blocks. No tensors."""
