"""`skip_padding`: has a graph return zeros at the positions that attention masks out.

The zeros are nodes of the graph. So the host, the engines and the checks agree on them, no value
inside the graph changes, and an engine can prove for itself which rows it need not compute.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch import fakes
from fxsplit_backend.frontend.aten.positions import Mask, Positions, Track
from fxsplit_backend.graph.values import value_of
from fxsplit_backend.ir.rows.layouts import row_axes

aten = torch.ops.aten
#: An added mask that is this low hides a key.
_LOW = -9e3
_ORIGIN = ("nn_module_stack", "stack_trace")


def zero_padding(module: GraphModule, returned: Collection[int], written: int) -> None:
    """In the results at the positions `returned`. Of a KV cache, only in the new rows.

    Those positions count from after the `written` results, which are copied into arguments.
    """
    graph, output = module.graph, module.graph.output_node()
    found, results = Positions(graph), list[Any](output.args[0])  # type: ignore[arg-type]
    with graph.inserting_before(output):
        zeros = _Zeros(module)
        for place, result in ((place, results[written + place]) for place in sorted(returned)):
            if result in found.caches and (track := found.tracks.get(new := result.args[0][-1])):
                parts = [*result.args[0][:-1], zeros.in_padding(new, track)]
                zeroed = zeros.like(result, result.target, parts, *result.args[1:])
                results[written + place] = zeroed
            elif track := found.tracks.get(result):
                is_dense = _torch.is_dense(value_of(result))  # Otherwise it would lose its strides.
                results[written + place] = zeros.in_padding(result, track) if is_dense else result
    output.args = (tuple(results),)
    module.recompile()


class _Zeros:
    """Adds nodes. Their values are made from shapes alone, so that no size gets a new guard."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self._open = functools.cache(self._open_keys)
        self._nodes: dict[Any, Node] = {}

    def in_padding(self, x: Node, track: Track) -> Node:
        """`x` itself if its texts and positions are not on axes of their own."""
        rows, value = row_axes(track.layout), value_of(x)
        is_plain = all(len(factors) == 1 for factors in rows.values())
        if not (is_plain and value.is_floating_point()):
            return x
        [length] = (axis for axis, factors in rows.items() if factors == (track.positions,))
        axes = [*(axis for axis in rows if axis != length), length]
        seen = functools.reduce(self._either, (self._open(mask) for mask in track.masks))
        if len(axes) == 1:  # The batch is fixed at one.
            seen = self._add(aten.squeeze.dim, (seen, 0), x, tuple(value_of(seen).shape[1:]))
        elif axes[0] > length:
            seen = self._add(aten.t.default, (seen,), x, tuple(value_of(seen).shape[::-1]))
        for axis in (axis for axis in range(value.dim()) if axis not in axes):
            seen = self._unsqueezed(seen, axis)
        zero = self.module.graph.call_function(aten.new_zeros.default, (x, []))
        self._describe(zero, x, self._empty(x, (), value.dtype))
        return self.like(x, aten.where.self, seen, x, zero)

    def like(self, x: Node, op: Any, *args: Any) -> Node:
        node = self.module.graph.call_function(op, args)
        if _torch.is_dense(value := value_of(x)):
            return self._describe(node, x, fakes.laid_out_like(value))
        return self._describe(node, x, self._empty(x, value.shape, value.dtype))

    def _unsqueezed(self, x: Node, axis: int) -> Node:
        shape = value_of(x).shape
        return self._add(aten.unsqueeze.default, (x, axis), x, (*shape[:axis], 1, *shape[axis:]))

    def _either(self, a: Node, b: Node) -> Node:
        pairs = zip(value_of(a).shape, value_of(b).shape, strict=True)
        shape = tuple(m if _torch.expression(n) == 1 else n for n, m in pairs)
        return self._add(aten.logical_or.default, (a, b), a, shape)

    def _open_keys(self, mask: Mask) -> Node:
        """For [texts, positions], whether any query may attend to it."""
        x, shape = mask.node, tuple(value_of(mask.node).shape)
        if value_of(x).dtype is not torch.bool:
            x = self._add(aten.le.Scalar, (x, _LOW), x, shape)
        if mask.hides:
            x = self._add(aten.logical_not.default, (x,), x, shape)
        x = self._add(aten.any.dims, (x, (1, 2)), x, (shape[0], shape[3]))
        length = value_of(mask.query).shape[2]
        if _torch.expression(shape[3]) in (1, _torch.expression(length)):
            return x
        start: Any = -length  # The keys of a KV cache come first.
        if not isinstance(length, int):
            size = self.module.graph.call_function(aten.sym_size.int, (mask.query, 2))
            start = self.module.graph.call_function(operator.neg, (size,))
            size.meta["val"], start.meta["val"] = length, -length
        return self._add(aten.slice.Tensor, (x, 1, start), x, (shape[0], length))

    def _add(self, op: Any, args: tuple[Any, ...], origin: Node, shape: Sequence[Any]) -> Node:
        """A node that gives booleans, which all results share."""
        if (op, args) not in self._nodes:
            node = self._nodes[op, args] = self.module.graph.call_function(op, args)
            self._describe(node, origin, self._empty(origin, shape, torch.bool))
        return self._nodes[op, args]

    def _empty(self, origin: Node, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with value_of(origin).fake_mode:
            empty: torch.Tensor = value_of(origin).new_empty(shape, dtype=dtype)
        return empty

    def _describe(self, node: Node, origin: Node, value: torch.Tensor) -> Node:
        node.meta |= {key: origin.meta[key] for key in _ORIGIN if key in origin.meta}
        node.meta["val"] = value
        return node
