"""The Serve graph and its settings."""
