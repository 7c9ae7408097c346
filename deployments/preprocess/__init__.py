"""Turns a request into a job: template, tokens, grammar and limits."""
