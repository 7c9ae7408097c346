"""Starting, watching and talking to a group of ranks."""
