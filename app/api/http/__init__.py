"""What every HTTP API shares: the door, request bodies, errors and responses."""
