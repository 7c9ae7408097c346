"""Calling the engine groups: which one, where it gets its prompt, and who takes over."""
