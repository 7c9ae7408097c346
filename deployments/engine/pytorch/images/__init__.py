"""Pictures in a prompt: rank 0 encodes each ahead of its sequence, and the features ride in the chunks."""
