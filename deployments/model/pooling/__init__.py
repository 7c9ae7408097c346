"""What an embedder's or a reranker's files say."""
