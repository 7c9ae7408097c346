"""The playground: one static page."""
