"""From a checkpoint to a `Model` that has passed its checks. `startup` has the sequence."""
