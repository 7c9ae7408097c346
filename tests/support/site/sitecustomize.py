"""Runs in every Python that the tests start. Garbage collection would take a third of each one's imports."""

import gc

gc.set_threshold(100_000)
