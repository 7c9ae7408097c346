"""A text prompt to token ids."""
