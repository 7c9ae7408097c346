"""Run each from the checkout as `python -m benchmarks.NAME`. docs/design/performance.md has the figures."""
