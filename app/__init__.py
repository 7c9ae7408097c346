"""The graph and its settings, the request's path, the APIs and the command line."""

from stopline import build

__all__ = ["build"]

if __name__ == "app":
    from stopline._short_names import forward

    __path__ = forward(__name__)
