"""One answer's token ids to its text and its end."""
