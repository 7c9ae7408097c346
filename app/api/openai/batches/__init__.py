"""OpenAI's Files and Batch APIs, and the work that a batch sets going."""
