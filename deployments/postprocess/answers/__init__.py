"""What a job makes of an engine's outputs: choices, beams or vectors."""
