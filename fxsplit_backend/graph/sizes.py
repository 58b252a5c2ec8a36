"""Finds the sizes: values that any piece can recompute from the shapes of tensors."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import SYMBOLIC, is_call, is_tensor, value_of

aten = torch.ops.aten
_ATEN_READS = (aten.sym_size.int, aten.sym_numel.default)
_METHOD_READS = ("size", "dim", "numel")
_ARITHMETIC_MODULES = ("_operator", "math", "torch")
#: Each piece repeats a size's whole recipe, so one with more steps is an ordinary non-tensor value.
_LONGEST_RECIPE = 200


def find_sizes(graph: Graph, allowed: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """Symbolic inputs, reads of a shape, and arithmetic on these alone.

    `allowed` is asked about the plain Python numbers of a graph that AOTAutograd did not trace.
    """
    recipes: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        symbolic = isinstance(value_of(node), SYMBOLIC)
        if node.op == "placeholder":
            if symbolic:
                recipes[node] = set()
        elif reads_shape(node) or _is_arithmetic(node):
            operands = node.all_input_nodes[reads_shape(node) :]
            if all(operand in recipes for operand in operands) and (symbolic or allowed(node)):
                recipe = {node}.union(*(recipes[operand] for operand in operands))
                if len(recipe) <= _LONGEST_RECIPE:
                    recipes[node] = recipe
    return set(recipes)


def reads_shape(node: Node) -> bool:
    if not is_call(node) or not node.args:
        return False
    if not isinstance(node.args[0], Node) or not is_tensor(node.args[0]):
        return False
    if node.op == "call_method":
        return node.target in _METHOD_READS
    return node.target in _ATEN_READS or (
        node.target is getattr and node.args[1] in ("shape", "ndim")
    )


def _is_arithmetic(node: Node) -> bool:
    return (
        node.op == "call_function"
        and not isinstance(node.target, _torch.OpOverload)
        and getattr(node.target, "__module__", None) in _ARITHMETIC_MODULES
        and isinstance(value_of(node), (*SYMBOLIC, int, float, torch.Size))
        and bool(node.all_input_nodes)
    )


def through_sizes(node: Node, sizes: Container[Node]) -> Iterator[Node]:
    """The node's inputs and, behind each one that is a size, what that size is computed from."""
    seen = set(node.all_input_nodes)
    pending = node.all_input_nodes[::-1]
    while pending:
        source = pending.pop()
        yield source
        if source in sizes:
            fresh = [behind for behind in source.all_input_nodes if behind not in seen]
            seen.update(fresh)
            pending.extend(fresh)


def changing_elements(graph: Graph) -> dict[int, torch.SymInt]:
    """The number of elements of each argument for which that is symbolic, by its position."""
    inputs = graph.find_nodes(op="placeholder")
    counts = {i: value_of(node).numel() for i, node in enumerate(inputs) if is_tensor(node)}
    return {i: count for i, count in counts.items() if isinstance(count, torch.SymInt)}


class ChangingSizes:
    """The symbolic sizes of a graph's arguments, each once.

    `places` has, for each expression, an argument and its axis, or None if that is the size itself.
    `batches` has the arguments of those that are a first axis.
    """

    def __init__(self, graph: Graph) -> None:
        found: dict[Any, tuple[int, int | None]] = {}
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            value = value_of(node)
            if isinstance(value, torch.SymInt):
                found.setdefault(_torch.expression(value), (position, None))
            elif is_tensor(node) and value.layout == torch.strided and not value.is_nested:
                for axis, size in enumerate(value.shape):
                    found.setdefault(_torch.expression(size), (position, axis))
        self.places = {size: place for size, place in found.items() if not isinstance(size, int)}
        self.batches = {size: i for size, (i, axis) in self.places.items() if axis == 0}

    def is_single(self, args: Sequence[Any]) -> bool:
        return all(args[position].shape[0] == 1 for position in self.batches.values())

    def of(self, args: Sequence[Any]) -> tuple[int, ...]:
        places = self.places.values()
        return tuple([args[i] if axis is None else args[i].shape[axis] for i, axis in places])
