"""The graph and its settings, the request's path, the APIs and the command line."""

from stopline import build

__all__ = ["build"]

if __name__ == "app":  # for `serve run app:build`
    from stopline.deployments import find_project_folders

    __path__ = find_project_folders(__name__)
