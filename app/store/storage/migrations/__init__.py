"""Alembic's environment, and the revisions of the stored format."""
