"""Speculation with a small model, which guesses the next tokens of the whole batch."""
