"""`stopline status` and `stopline apply`."""
