"""The stop-criteria stage. These three names are all that a criterion of your own needs."""

from stopline.deployments.stop.base import Criterion, Piece, Stop

__all__ = ["Criterion", "Piece", "Stop"]
