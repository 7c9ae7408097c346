"""Learns a model's dialect by rendering small conversations with its template and comparing the results."""
