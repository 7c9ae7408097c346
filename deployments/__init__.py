"""The stages of the graph. Internal, apart from what `deployments.stop` exports for operators' criteria."""
