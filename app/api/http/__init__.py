"""What every HTTP API shares: keys, middleware, request bodies, errors and responses."""
