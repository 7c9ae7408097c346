"""The stages of the graph."""

if __name__ == "deployments":
    from stopline._short_names import forward

    __path__ = forward(__name__)
