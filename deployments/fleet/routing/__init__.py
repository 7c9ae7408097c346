"""Chooses an engine group for each call, by predicted time. It has no Ray and no clock."""

from stopline.deployments.fleet.routing.forecast import Forecast
from stopline.deployments.fleet.routing.router import QUEUE_TOO_LONG, RoundRobin, Router
from stopline.deployments.fleet.routing.view import Booking, Demand, GroupView

__all__ = ["QUEUE_TOO_LONG", "Booking", "Demand", "Forecast", "GroupView", "RoundRobin", "Router"]
