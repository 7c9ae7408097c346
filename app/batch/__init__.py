"""Runs a file of requests in OpenAI's batch format. It knows neither the store nor where the server is."""
