"""The stateless part of OpenAI's Responses API."""
