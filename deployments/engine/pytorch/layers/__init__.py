"""What takes the place of transformers' linear layers, embeddings and experts on each device."""
