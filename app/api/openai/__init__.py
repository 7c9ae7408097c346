"""OpenAI's API: models, completions, chat and responses, with `/tokenize` and `/detokenize`."""
