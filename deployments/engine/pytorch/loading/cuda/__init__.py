"""What only the Triton path does at start."""
