"""The rules that many replicas share: fair order, routing and tenants' limits. No Ray."""
