"""Tenants' limits and charges, as one ingress replica keeps them."""
