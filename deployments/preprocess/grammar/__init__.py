"""Holds a reply to its format and tools, with a grammar that llguidance is known to compile."""
