"""Embeddings in OpenAI's form, and reranking in Cohere's and Jina's."""
