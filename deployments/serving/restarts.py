"""Tells a starting replica whether it takes the place of one that failed.

A failed replica exits at once, or is killed, so it cannot report that itself. Each running replica leaves a
marker in Ray's key-value store, and only an orderly shutdown removes it.
"""

import ray
from ray import serve
from ray.experimental import internal_kv

_NAMESPACE = "stopline-replicas"


def mark_running() -> bool:
    """Call it once the replica has loaded. True if it replaces a failed one; each is claimed only once."""
    name = _actor_name()
    deployment = name[: name.rindex("#") + 1]
    # Markers first: a replica that starts between the two readings must not look dead.
    markers = {key.decode() for key in internal_kv._internal_kv_list(deployment, namespace=_NAMESPACE)}
    living = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
    internal_kv._internal_kv_put(name, b"", namespace=_NAMESPACE)
    return any(internal_kv._internal_kv_del(dead, namespace=_NAMESPACE) for dead in markers - living)


def mark_stopped() -> None:
    """Call it when a healthy replica shuts down."""
    internal_kv._internal_kv_del(_actor_name(), namespace=_NAMESPACE)


def _actor_name() -> str:
    """`SERVE_REPLICA::application#deployment#replica`."""
    return str(serve.get_replica_context().replica_id.to_full_id_str())
