"""OpenAI's Responses API. All that needs the store is in `stored/`."""
