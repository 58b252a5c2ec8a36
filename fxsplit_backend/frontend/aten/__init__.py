"""From a Dynamo graph to functional ATen graphs."""

from fxsplit_backend.frontend.aten.capture import CapturedGraph, for_each_aten_graph

__all__ = ["CapturedGraph", "for_each_aten_graph"]
