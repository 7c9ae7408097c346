"""Replays a trace on a virtual clock, through the product's own router, scaler and scheduler."""
