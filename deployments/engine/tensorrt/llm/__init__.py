"""The library's `LLM`: its arguments, its start, and what it turns out to honour."""
