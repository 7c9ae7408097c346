"""The fast path on CPU: a loaded model that is shaped like Llama runs each step in one native call."""
