"""The paged KV cache: how large it is, and how a step's chunks read and write it."""
