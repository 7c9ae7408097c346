"""The tables, and the transactions on them: plain functions that take a `Transaction`."""
