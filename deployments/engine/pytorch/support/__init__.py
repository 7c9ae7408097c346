"""Which models and checkpoints the engine can serve, told from their configs. Imports no torch."""
