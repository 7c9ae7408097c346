"""The APIs. Each turns its own wire format into a `Request`, and deltas into its own replies."""
