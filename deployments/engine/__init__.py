"""The engine stage: token ids in, token ids out, computed by one MPI job per replica."""
