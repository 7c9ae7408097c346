"""Triton's protocol over gRPC."""
