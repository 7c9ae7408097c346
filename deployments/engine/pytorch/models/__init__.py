"""The ways to run a step: transformers' layers eagerly, one native call, or queued on a GPU."""
