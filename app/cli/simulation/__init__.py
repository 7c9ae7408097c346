"""`stopline simulate` and `stopline plan`."""
