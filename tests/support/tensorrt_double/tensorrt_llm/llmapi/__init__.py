from .result import RequestError

__all__ = ["RequestError"]
