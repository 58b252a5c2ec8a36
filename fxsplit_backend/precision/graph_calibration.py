"""A graph's calibration, with its layers named so that another trace of the model finds them.

The names of nodes and pieces depend on torch and on the plan. A layer's *place* has only its
module's path, its kind, its weight's shape, and its number among the layers alike in those.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.origin import module_path
from fxsplit_backend.graph.values import is_tensor, is_weight, value_of
from fxsplit_backend.ir.quantization.recipes import Ranges
from fxsplit_backend.ir.quantization.survey import Option
from fxsplit_backend.precision.calibration import Calibration, option_from

#: The kind of layer that an operator is, and which of its arguments is the weight.
_LAYERS = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "mv"), ("linear", 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), ("linear", 2)),
    **dict.fromkeys(("convolution", "_convolution"), ("convolution", 1)),
    **dict.fromkeys(("embedding", "index_select", "index"), ("table", 0)),
}

#: A size that changes is None.
Shape = Sequence[int | None]


class Site(NamedTuple):
    """Of a node. `operator` is as in "aten.addmm.default", and `shapes` are its arguments'."""

    name: str
    operator: str
    path: str
    shapes: Sequence[Shape]


def places_of(sites: Iterable[Site]) -> dict[str, str]:
    """By the nodes' names."""
    places, seen = {}, Counter[str]()
    for name, operator, path, shapes in sites:
        short = operator.removeprefix("aten.").partition(".")[0]
        kind, position = _LAYERS.get(short, (short, len(shapes)))
        shape = shapes[position] if position < len(shapes) else ()
        sizes = sorted(map(str, shape[-2:] if kind == "linear" else shape))
        seen[place := f"{path}:{kind}:{'x'.join(sizes)}"] += 1
        places[name] = f"{place}:{seen[place]}"
    return places


def places_in(graph: GraphModule) -> dict[str, str]:
    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    return places_of(
        Site(n.name, str(n.target), module_path(n) or "", list(map(_shape, n.args))) for n in calls
    )


def inputs_of(graph: GraphModule) -> list[str]:
    """What tells apart graphs with the same layers, such as a prompt's and a step's."""
    nodes = graph.graph.find_nodes(op="placeholder")
    return sorted(str(_shape(node)) for node in nodes if is_tensor(node) and not is_weight(node))


def _shape(argument: Any) -> Shape:
    if not (isinstance(argument, Node) and is_tensor(argument)):
        return []
    terms = map(_torch.expression, value_of(argument).shape)
    return [term if isinstance(term, int) else None for term in terms]


@dataclass(frozen=True, eq=False)
class LayerCalibration:
    """`tolerance` is the whole graph's. The other fields are as in `Calibration`."""

    tolerance: float
    calls: int
    ranges: Ranges | None
    options: list[Option]
    chosen: Option | None


def by_place(
    calibration: Calibration, places: Mapping[str, str], tolerance: float
) -> dict[str, LayerCalibration]:
    """A layer's name is that of a node, and its number among the node's layers."""
    found = {}
    for name, options in calibration.options.items():
        node, _, number = name.rpartition(" ")
        ranges, chosen = calibration.ranges.get(name), calibration.chosen.get(name)
        layer = LayerCalibration(tolerance, calibration.calls, ranges, options, chosen)
        found[f"{places.get(node, node)} {number}"] = layer
    return found


@dataclass(frozen=True, eq=False)
class GraphCalibration:
    precision: str
    inputs: list[str]
    layers: Mapping[str, LayerCalibration]

    def among(self, places: Mapping[str, str]) -> dict[str, LayerCalibration]:
        """The layers that are at one of these nodes' places, by the names that they have there."""
        nodes = {place: node for node, place in places.items()}
        parts = ((key.rpartition(" "), layer) for key, layer in self.layers.items())
        return {f"{nodes[at]} {number}": layer for (at, _, number), layer in parts if at in nodes}

    def for_piece(self, places: Mapping[str, str], share: float) -> Calibration | None:
        """The piece has the nodes in `places`, and `share` of the graph's tolerance."""
        if not (layers := self.among(places)):
            return None
        return Calibration(
            self.precision,
            max(layer.tolerance for layer in layers.values()) * share,
            max(layer.calls for layer in layers.values()),
            {name: layer.ranges for name, layer in layers.items() if layer.ranges},
            {name: layer.options for name, layer in layers.items()},
            {name: layer.chosen for name, layer in layers.items() if layer.chosen},
        )

    def to_json(self, shelve: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        def fields(layer: LayerCalibration) -> dict[str, Any]:
            ranges = layer.ranges and shelve(np.stack(dataclasses.astuple(layer.ranges)))
            return dataclasses.asdict(dataclasses.replace(layer, ranges=None)) | {"ranges": ranges}

        layers = {place: fields(layer) for place, layer in self.layers.items()}
        return {"precision": self.precision, "inputs": self.inputs, "layers": layers}

    @staticmethod
    def from_json(
        stored: Mapping[str, Any], unshelve: Callable[[Any], np.ndarray]
    ) -> "GraphCalibration":
        def layer(fields: Mapping[str, Any]) -> LayerCalibration:
            return LayerCalibration(
                fields["tolerance"],
                fields["calls"],
                fields["ranges"] and Ranges(*np.array(unshelve(fields["ranges"]))),
                list(map(option_from, fields["options"])),
                fields["chosen"] and option_from(fields["chosen"]),
            )

        layers = {place: layer(fields) for place, fields in stored["layers"].items()}
        return GraphCalibration(stored["precision"], stored["inputs"], layers)


def joined(
    graph: GraphModule,
    pieces: Sequence[tuple[Calibration, float]],
    earlier: GraphCalibration | None,
) -> GraphCalibration | None:
    """Lays the pieces' calibrations, each with the graph's tolerance then, over an earlier one."""
    places, precision = places_in(graph), pieces[0][0].precision
    layers = dict(earlier.layers) if earlier and earlier.precision == precision else {}
    for own, tolerance in pieces:
        layers |= by_place(own, places, tolerance)
    return GraphCalibration(precision, inputs_of(graph), layers) if layers else None
