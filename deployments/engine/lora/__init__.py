"""LoRA adapters, above the backends: their names and files, and which ones a group holds."""
