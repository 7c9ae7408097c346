"""The grammar of tool calls in any dialect, and the types that their arguments are read with."""
