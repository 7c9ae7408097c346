"""From a step's logits to each sequence's new tokens, on the host or on a GPU."""
