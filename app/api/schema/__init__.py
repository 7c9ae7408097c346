"""What the requests of every API share: strict validation, and the fields that are ours."""
