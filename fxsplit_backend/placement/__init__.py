"""Plans a model across several devices, and runs the plan as a pipeline."""

from fxsplit_backend.placement.cost import NodeLatency
from fxsplit_backend.placement.devices import Device
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.placement import Placement
from fxsplit_backend.placement.planning import place
from fxsplit_backend.placement.skeleton import without_weights

__all__ = ["Device", "NodeLatency", "Placement", "PlacementError", "place", "without_weights"]
