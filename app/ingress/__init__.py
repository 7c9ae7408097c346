"""A request's path from an API to the stages, and the deployment that holds it."""
