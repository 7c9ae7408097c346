"""LoRA adapters as PEFT saves them: their names, their files, and what the files mean. Needs no torch."""
