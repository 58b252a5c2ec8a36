"""Proves that a graph computes each row of a batch from that row alone.

It follows the batch through the nodes, once. Every tensor must either hold the rows along one axis,
or be the same for any batch. An operator that has no rule ends the proof.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.symbolic import may_be
from fxsplit_backend.graph.batch_rules import Labels, Rule, broadcast, rule_for
from fxsplit_backend.graph.sizes import ChangingSizes, reads_shape
from fxsplit_backend.graph.values import (
    SYMBOLIC,
    acts_on_the_world,
    arguments_by_name,
    is_opaque,
    is_random,
    is_tensor,
    is_weight,
    value_of,
)

_BATCH = sympy.Symbol("batch", integer=True, positive=True)
_RESHAPES = {"view", "_unsafe_view", "reshape"}
_FILLS = {f"{new}{kind}" for new in ("", "new_") for kind in ("empty", "full", "ones", "zeros")}
#: They move elements and change none.
_MOVES = {*_RESHAPES, "alias", "clone", "expand", "permute", "slice", "transpose", "unsqueeze"}
#: The arguments in which the batch's size only gives a shape.
_SHAPES = ("size", "shape", "repeats", "end", "N")
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv)
#: So many of a graph's symbolic sizes are tried as its batch.
_TRIES = 3


class Rows(NamedTuple):
    """Where a value holds the batch: `axis` is [outer, batch, the rest], flattened.

    A size that grows with the batch has no axis. `is_numbering` marks `arange(batch)`, which is
    good only for taking each row of another tensor.
    """

    axis: int | None
    outer: Any = 1
    is_numbering: bool = False


@dataclass(frozen=True)
class Batch:
    """The proof holds for calls in which all `sizes` are equal, for batches from `fewest` up.

    `arguments` and `results` have None for what is the same for any batch.
    """

    sizes: tuple[Any, ...]
    fewest: int
    arguments: tuple[Rows | None, ...]
    results: tuple[Rows | None, ...]


def independent_batch(graph: Graph) -> Batch | None:
    """The graph's symbolic batch, if its rows are proved to be independent."""
    placeholders = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    for sizes in list(_candidates(graph))[:_TRIES]:
        try:
            found = _Proof(sizes).through(graph)
        except _Unproved:
            continue
        ends = tuple(found.get(node) if isinstance(node, Node) else None for node in results)
        if all(end is None or (isinstance(end, Rows) and not end.is_numbering) for end in ends):
            fewest = 1 if all(may_be(size, 1) for size in sizes.values()) else 2
            return Batch(tuple(sizes), fewest, tuple(map(found.get, placeholders)), ends)
    return None


def _candidates(graph: Graph) -> Iterator[dict[Any, Any]]:
    """Each maps expressions to their sizes. An input and its mask often have a symbol each for
    one batch, so first axes that were equal when traced are first tried together."""
    values = list(map(value_of, graph.find_nodes(op="placeholder")))
    sizes = {
        term: values[i] if axis is None else values[i].shape[axis]
        for term, (i, axis) in ChangingSizes(graph).places.items()
    }
    leading = [v.shape[0] for v in values if isinstance(v, torch.Tensor) and v.dim()]
    firsts = [term for term in dict.fromkeys(map(_torch.expression, leading)) if term in sizes]
    terms = [t for t in dict.fromkeys([*firsts, *sizes]) if t.is_Symbol] or list(sizes)
    for term in terms:
        equal = [t for t in firsts if _torch.hint(sizes[t]) == _torch.hint(sizes[term])]
        equal = [t for t in equal if t.is_Symbol]
        if equal[1:] and term == equal[0]:
            yield {t: sizes[t] for t in equal}
        yield {term: sizes[term]}


class _Unproved(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unproved


def _is_multiple(size: Any, factor: Any) -> bool:
    return factor == 1 or sympy.denom(sympy.sympify(size) / factor) == 1


class _Proof:
    """`batch` has the expressions that stand for the batch's size."""

    def __init__(self, batch: Mapping[Any, Any]) -> None:
        self._renamed = dict.fromkeys(batch, _BATCH)
        self._symbols = set[Any]().union(*(term.free_symbols for term in batch))
        self._sizes: dict[Any, tuple[Any, bool]] = {}
        self._shapes: dict[int, tuple[list[Any], int | None]] = {}
        #: Only the nodes that depend on the batch. A tuple has None for an item without rows.
        self._found: dict[Node, Any] = {}

    def through(self, graph: Graph) -> dict[Node, Any]:
        for node in graph.nodes:
            if node.op != "output" and (rows := self._rows_of(node)) is not None:
                self._found[node] = rows
        return self._found

    def _size(self, size: Any) -> tuple[Any, bool]:
        """Its expression, and whether that has the batch in it, which it may only as a factor."""
        term = _torch.expression(size)
        if isinstance(term, int | float):
            return term, False
        if term not in self._sizes:
            renamed = term.xreplace(self._renamed)
            _require(self._symbols.isdisjoint(renamed.free_symbols))
            if grows := _BATCH in renamed.free_symbols:
                _require(isinstance(size, torch.SymInt))
                product = renamed.xreplace({_BATCH: sympy.S.One}) * _BATCH
                _require(product == renamed or sympy.expand(product - renamed) == 0)
                renamed = product
            self._sizes[term] = renamed, grows
        return self._sizes[term]

    def _shape(self, tensor: Any) -> tuple[list[Any], int | None]:
        """Its sizes' expressions, and the one axis that grows with the batch."""
        if id(tensor) not in self._shapes:
            _require(isinstance(tensor, torch.Tensor))
            _require(tensor.layout is torch.strided and not tensor.is_nested)
            sizes = list(map(self._size, tensor.shape))
            axes = [axis for axis, (_, grows) in enumerate(sizes) if grows]
            _require(len(axes) <= 1)
            self._shapes[id(tensor)] = [size for size, _ in sizes], axes[0] if axes else None
        return self._shapes[id(tensor)]

    def _rows_of(self, node: Node) -> Any:
        value = value_of(node)
        sources = [source for source in node.all_input_nodes if source in self._found]
        if isinstance(value, (*SYMBOLIC, int, float)):
            computes = node.target in _ARITHMETIC and not any(map(is_tensor, sources))
            _require(not sources or computes or reads_shape(node))
            return Rows(None) if self._size(value)[1] else None
        if node.op in ("placeholder", "get_attr"):
            axis = self._shape(value)[1]
            _require(axis is None or not is_weight(node))
            return None if axis is None else Rows(axis)
        _require(node.op == "call_function" and not (is_opaque(node) or is_random(node)))
        _require(not acts_on_the_world(node))
        if not sources:
            _require(not is_tensor(node) or self._shape(value)[1] is None)
            return None
        if node.target is operator.getitem:
            _require(isinstance(items := self._found[sources[0]], list))
            _require((rows := items[node.args[1]]) or not node.users)
            return rows
        _require(isinstance(node.target, _torch.OpOverload))
        return self._through_operator(node, sources)

    def _through_operator(self, node: Node, sources: Sequence[Node]) -> Any:
        op: Any = node.target
        name, value = op.overloadpacket.__name__, value_of(node)
        arguments = arguments_by_name(op, node.args, node.kwargs)
        operands: list[tuple[str, Node]] = []
        for key, given in arguments.items():
            for item in given if isinstance(given, list | tuple) else (given,):
                if isinstance(item, Node) and is_tensor(item):
                    operands.append((key, item))
                elif isinstance(item, Node) and item in self._found:
                    _require(key in _SHAPES)
        tensors = [source for source in sources if is_tensor(source)]
        if name in _FILLS or not tensors:
            return self._made_from_sizes(name, arguments, value)
        rows = self._found[tensors[0]]
        is_numbering = any(self._found[source].is_numbering for source in tensors)
        if name == "index":
            is_numbering = False
            self._line_up(self._index_labels(arguments["self"], arguments["indices"]))
        elif name in _RESHAPES:
            _require("dtype" not in arguments)
            rows = self._reshaped(tensors[0], value)
        else:
            rule = self._rule(op, arguments)
            if name == "cat":  # It skips these, and a KV cache starts as one.
                operands = [(key, n) for key, n in operands if self._of(n) != [0]]
            self._line_up([(n, rule(key, self._of(n), arguments)) for key, n in operands])
        _require(name in _MOVES or not is_numbering)
        if name in _RESHAPES and not is_numbering:
            return rows
        size = self._of(tensors[0])[self._found[tensors[0]].axis]

        def carried(result: Any) -> Rows | None:
            shape, axis = self._shape(result) if result is not None else ([], None)
            is_kept = axis is not None and shape[axis] == size
            return Rows(axis, rows.outer, is_numbering) if is_kept else None

        if isinstance(value, tuple | list):
            return list(map(carried, value))
        _require(result := carried(value))
        return result

    def _of(self, node: Node) -> list[Any]:
        return self._shape(value_of(node))[0]

    def _rule(self, op: Any, arguments: Mapping[str, Any]) -> Rule:
        """A slice from 0 takes all of the batch, if the result has as many rows."""
        if op is torch.ops.aten.slice.Tensor and not arguments["start"] and arguments["step"] == 1:
            source = arguments["self"]
            if self._found[source].axis == arguments["dim"] % len(self._of(source)):
                return broadcast
        if (rule := rule_for(op)) is None or arguments.get("end") in self._found:
            raise _Unproved
        return rule

    def _line_up(self, operands: Sequence[tuple[Node, Labels]]) -> None:
        """The batch has one label, size and order in all operands, and no other axis has it."""
        kinds = {
            (labels[rows.axis], self._of(node)[rows.axis], rows.outer)
            for node, labels in operands
            if (rows := self._found.get(node))
        }
        _require(len(kinds) == 1)
        label = kinds.pop()[0]
        _require(label is not None)
        for node, labels in operands:
            _require(list(labels).count(label) == (node in self._found))

    def _index_labels(self, source: Node, indices: Sequence[Any]) -> list[tuple[Node, Labels]]:
        own: list[Any] = list(range(len(self._of(source))))
        operands: list[tuple[Node, Labels]] = [(source, own)]
        _require(not (source in self._found and self._found[source].is_numbering))
        for axis, index in enumerate(indices):
            if index is not None:
                _require(value_of(index).dtype in (torch.int32, torch.int64))
                labels, rows = broadcast("", self._of(index), {}), self._found.get(index)
                own[axis] = labels[rows.axis] if rows and rows.is_numbering else None
                operands.append((index, labels))
        return operands

    def _reshaped(self, source: Node, result: Any) -> Rows:
        """As many elements lie outside the batch as before."""
        rows, (shape, axis) = self._found[source], self._shape(result)
        if axis is None:
            raise _Unproved
        outside = math.prod(self._of(source)[: rows.axis]) * rows.outer
        if outside == (leading := math.prod(shape[:axis])):
            return Rows(axis)
        outer = sympy.sympify(outside) / leading
        _require(_is_multiple(outside, leading) and _is_multiple(shape[axis] / _BATCH, outer))
        return Rows(axis, outer)

    def _made_from_sizes(self, name: str, arguments: Mapping[str, Any], result: Any) -> Rows | None:
        """All its rows are equal, or it numbers them."""
        shape, axis = self._shape(result)
        if name == "arange":
            _require(shape == [_BATCH] and not arguments.get("start"))
            _require(arguments.get("step", 1) == 1)
            return Rows(0, is_numbering=True)
        if name == "expand" and axis is not None:
            _require(axis - len(shape) not in broadcast("", self._of(arguments["self"]), {}))
        else:
            _require(name in _FILLS or (name == "repeat" and axis is not None))
        return None if axis is None else Rows(axis)
