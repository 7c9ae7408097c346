"""Other weights for a running group, and its pauses and sleep. See docs/guides/rl.md."""
