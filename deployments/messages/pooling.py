"""Names that the tenants' and the adapters' services still import."""

from stopline.deployments.messages import Delta, Request

PoolingRequest, Vectors = Request, Delta
