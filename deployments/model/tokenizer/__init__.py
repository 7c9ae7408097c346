"""A model's tokenizer, and the bytes of its tokens."""
