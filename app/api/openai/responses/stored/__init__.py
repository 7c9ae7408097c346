"""Responses that build on earlier ones, are kept, or run in the background; and conversations."""
