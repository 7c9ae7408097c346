"""A conversation to text: fitted to the chat template, rendered, and truncated to the context."""
