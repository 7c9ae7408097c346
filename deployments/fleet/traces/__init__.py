"""Traces of requests: when each came, how long it was, and which prompts began alike. They hold no text."""
