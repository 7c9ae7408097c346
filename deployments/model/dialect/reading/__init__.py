"""Reads a model's output as its dialect says. Every result is the same however the text is split."""
