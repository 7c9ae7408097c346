"""`stopline check`: tests a running server on its own model, over OpenAI's API."""
