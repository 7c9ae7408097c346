"""The routes that see and change the running server."""
