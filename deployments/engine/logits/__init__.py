"""From a model's logits to a token, for every backend: per-request rules, then the draw."""
