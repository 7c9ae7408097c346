"""The routes that need the cluster, and so are no API's."""
