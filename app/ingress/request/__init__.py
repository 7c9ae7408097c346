"""One request's way through a model's stages."""
