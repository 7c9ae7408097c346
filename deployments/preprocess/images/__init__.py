"""Images in a conversation: their files, and their tokens in the prompt."""
