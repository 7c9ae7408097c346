"""`stopline serve`: the command, and the two child processes that do its work."""
