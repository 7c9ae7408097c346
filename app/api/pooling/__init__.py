"""Embeddings and reranking, in the forms of OpenAI, Cohere, Jina, Voyage, vLLM, TEI and NVIDIA NIM."""
