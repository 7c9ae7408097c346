"""The database and the files themselves. These calls block, and `local` gives them threads."""
