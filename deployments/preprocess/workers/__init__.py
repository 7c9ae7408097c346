"""Where costly work runs, and how it ends with its caller: threads, and processes with limits."""
