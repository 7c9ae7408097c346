"""Stopline: `serve run app:build`."""
