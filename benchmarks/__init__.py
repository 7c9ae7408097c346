"""Run each from the checkout as `python -m benchmarks.NAME`. docs/performance.md has the figures."""
