"""The sizes that a graph's calls may have besides one call's, and the cost of a call at each."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.symbolic import conditions_on
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import is_view, is_weight, op_name, tensors_of, value_of
from fxsplit_backend.graph.work import flops

#: A value for each free symbol.
Point = tuple[int, ...]

_LARGEST_BATCH, _LONGEST = 64, 512
#: Of more points than this, a sample is taken.
_MOST_POINTS = 1000
#: Moving a byte, and starting an operator at a new shape, take as long as so many FLOPs.
_PER_BYTE, _PER_NODE = 4, 4e6


class OtherSizes:
    """`free` has the symbols that vary on their own, and `seen` their values in the call `args`.

    The other symbols follow these: a mask has its input's batch, and its KV cache's length plus 1.
    """

    def __init__(self, graph: Graph, args: Sequence[Any]) -> None:
        self._changing = changing = ChangingSizes(graph)
        placeholders = graph.find_nodes(op="placeholder")
        traced = [value_of(placeholders[i]) for i, _ in changing.places.values()]
        axes = [axis for _, axis in changing.places.values()]
        sizes = [v if axis is None else v.shape[axis] for v, axis in zip(traced, axes, strict=True)]
        hints, self._conditions = conditions_on(sizes)
        self._given = changing.of(args)
        given = dict(zip(changing.places, self._given, strict=True))
        now = {symbol: given.get(symbol, hint) for symbol, hint in hints.items()}
        inputs = [t for node in placeholders if not is_weight(node) for t in tensors_of(node)]
        shapes = [tuple(map(_torch.expression, tensor.shape)) for tensor in inputs]
        self._batches = {shape[0] for shape in shapes if shape}
        images = (s[-2:] for s, t in zip(shapes, inputs, strict=True) if t.dim() > 3)
        self._sides = {side for pair in images if now.keys() >= set(pair) for side in pair}
        self._leaders = self._leaders_of(graph, now, shapes)
        self.free = [symbol for symbol in now if symbol not in self._leaders]
        self.seen: Point = tuple(now[symbol] for symbol in self.free)
        #: For each free symbol, whether it is a batch's size.
        self.is_batch = [symbol in self._batches for symbol in self.free]
        self._values: dict[Any, tuple[Any, list[int], dict[Point, Any]]] = {}
        self._work, self._ends, self._largest = _costs(graph)

    def _leaders_of(
        self, graph: Graph, now: Mapping[Any, int], shapes: Sequence[tuple[Any, ...]]
    ) -> dict[Any, Any]:
        """A symbol follows another with its value, or else a sum in the graph that has it."""
        leaders: dict[Any, Any] = {}
        # Where a square image's sides are equal, its mask's width follows its width.
        axes = {size: axis - len(shape) for shape in shapes for axis, size in enumerate(shape)}
        pairs = itertools.combinations(now, 2)
        for first, second in sorted(pairs, key=lambda two: axes.get(two[0]) != axes.get(two[1])):
            is_alike = (first in self._batches) == (second in self._batches)
            is_apart = any(first in shape and second in shape for shape in shapes)
            if is_alike and not is_apart and now[first] == now[second]:
                leaders.setdefault(second, leaders.get(first, first))
        for symbol in filter(leaders.__contains__, now):  # Its leader may have got one since.
            leaders[symbol] = leaders.get(leaders[symbol], leaders[symbol])
        sizes = (size for node in graph.nodes for t in tensors_of(node) for size in t.shape)
        terms = dict.fromkeys(_torch.expression(s) for s in sizes if isinstance(s, torch.SymInt))
        sums = [term.xreplace(leaders) for term in terms if getattr(term, "is_Add", False)]
        sums = [term for term in sums if all(part.is_Atom for part in term.args)]
        taken = self._batches.union(*(term.free_symbols for term in sums))
        for symbol in (s for s in now if s not in taken and s not in leaders):
            equal = (term for term in sums if _torch.evaluate(term, now) == now[symbol])
            if (leader := next(equal, None)) is not None:
                leaders = {s: leader if old == symbol else old for s, old in leaders.items()}
                leaders[symbol] = leader
        return leaders

    def points(self) -> list[Point]:
        """Likely sizes. They have yet to be `allowed`."""
        ladders = [self._ladder(*pair) for pair in zip(self.free, self.seen, strict=True)]
        if math.prod(map(len, ladders)) <= _MOST_POINTS:
            return list(itertools.product(*ladders))
        choose, seen = random.Random(0).choice, self.seen
        single = [(*seen[:i], n, *seen[i + 1 :]) for i, ns in enumerate(ladders) for n in ns]
        mixed = [tuple(map(choose, ladders)) for _ in range(_MOST_POINTS - len(single))]
        return list(dict.fromkeys([*single, *mixed]))

    def _ladder(self, symbol: Any, seen: int) -> list[int]:
        """Odd, even and multiples of 16, in each power of two that requests may reach."""
        if not seen:  # A blank KV cache has no values to make a longer one of.
            return [0]
        if symbol in self._batches:
            low, high = 1, max(_LARGEST_BATCH, 2 * seen)
        elif symbol in self._sides or seen > _LONGEST:
            low, high = seen // 2, 2 * seen
        else:
            low, high = 1, max(_LONGEST, 2 * seen)
        steps = [2**bits + more for bits in range(high.bit_length()) for more in (0, 1)]
        even = [size // 2 * 2 + 2 for size in (low, seen)]
        near = [seen, seen + 1, *even] if low > 1 else [seen, 6, 15]
        return sorted({n for n in (*steps, *near) if max(low, 1) <= n <= high})

    def value(self, term: Any, point: Point) -> Any:
        """That of an expression, or None if it depends on data."""
        if isinstance(term, int):
            return term
        if term not in self._values:
            led = term.xreplace(self._leaders)
            used = [i for i, symbol in enumerate(self.free) if symbol in led.free_symbols]
            self._values[term] = led, used, {}
        led, used, known = self._values[term]
        if (key := tuple([point[i] for i in used])) not in known:
            try:
                value = led.xreplace({self.free[i]: sympy.Integer(point[i]) for i in used})
            except (ZeroDivisionError, AssertionError):  # torch's Mod takes no negative number.
                value = sympy.Integer(0)
            is_open = bool(value.free_symbols)
            known[key] = None if is_open else int(value) if value.is_Integer else bool(value)
        return known[key]

    def sizes(self, point: Point) -> tuple[int, ...]:
        """The graph's `ChangingSizes`."""
        return tuple([self.value(term, point) for term in self._changing.places])

    def allowed(self, point: Point) -> bool:
        """Whether the symbols' ranges and the trace's guards hold, as far as they are known."""
        holds = all(self.value(condition, point) in (True, None) for condition in self._conditions)
        pairs = zip(self.sizes(point), self._given, strict=True)
        return holds and all(size > 0 or size == given for size, given in pairs)

    def work(self, point: Point) -> float:
        """An estimate of a call's time, in FLOPs."""
        return sum(self._scaled(self._work, point))

    def memory(self, point: Point) -> float:
        """The bytes of a call's inputs, its results and the largest value between them."""
        return sum(self._scaled(self._ends, point)) + max(self._scaled(self._largest, point))

    def _scaled(self, amounts: Mapping[tuple[Any, ...], float], point: Point) -> list[float]:
        return [
            math.prod([self.value(term, point) or 1 for term in terms], start=amount)
            for terms, amount in amounts.items()
        ]


_Amounts = dict[tuple[Any, ...], float]


def _costs(graph: Graph) -> tuple[_Amounts, _Amounts, _Amounts]:
    """Work, the bytes of inputs and results, and those of single values. Each is an amount that is
    multiplied by some symbolic sizes."""
    work: Any = Counter({(): _PER_NODE * len(graph.nodes)})
    ends: Any = Counter()
    largest: _Amounts = {(): 0}
    results = set(graph.output_node().all_input_nodes)
    for node in graph.nodes:
        if is_view(node) or not (tensors := tensors_of(node)) or tensors[0].is_nested:
            continue
        terms, traced = _symbolic_among(tensors[0].shape)
        size = math.prod(map(_torch.hint, tensors[0].shape)) * tensors[0].element_size() / traced
        work[terms] += _PER_BYTE * size
        if not is_weight(node):
            largest[terms] = max(size, largest.get(terms, 0))
            ends[terms] += size if node.op == "placeholder" or node in results else 0
        terms, traced = _symbolic_among([*tensors[0].shape, *_summed_over(node)])
        work[terms] += flops(node) / traced
    return work, ends, largest


def _symbolic_among(sizes: Sequence[Any]) -> tuple[tuple[Any, ...], int]:
    """Their expressions, and their product when traced."""
    symbolic = [size for size in sizes if not isinstance(_torch.expression(size), int)]
    return tuple(map(_torch.expression, symbolic)), math.prod(map(_torch.hint, symbolic)) or 1


def _summed_over(node: Node) -> Sequence[Any]:
    """The size that attention or a matmul sums over, which its result does not show."""
    name = op_name(node)
    if "scaled_dot_product" in name or name in ("aten.bmm.default", "aten.mm.default"):
        second: Any = node.args[1]
        return [value_of(second).shape[-2]]
    return []
