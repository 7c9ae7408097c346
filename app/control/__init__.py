"""Changes a running server: what a change touches, the state that replicas follow, and the rollout."""
