"""Follows the positions of a self-attention that has a mask, through the ATen nodes after it."""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.batch_rules import rule_for
from fxsplit_backend.graph.values import arguments_by_name, is_tensor, is_weight, value_of
from fxsplit_backend.ir.rows.layouts import Index, Layout, layout_of, regrouped, row_axes

_RESHAPES = {"view", "_unsafe_view", "reshape", "unsqueeze", "squeeze"}
_COPIES = {"alias", "clone", "detach", "_to_copy", "expand"}
_PERMUTATIONS = {"permute", "transpose", "t"}
#: Besides pointwise ones, these may lie between a projection and attention.
_ON_THE_WAY = {*_RESHAPES, *_COPIES, *_PERMUTATIONS, "cat", "stack", "slice", "select", "unbind"}
_ON_THE_WAY |= {"split", "split_with_sizes", "getitem", "mean", "native_layer_norm"}
_LOW = -9e3


@dataclass(frozen=True)
class Mask:
    """It is added to the scores, or is true for each key that it `hides`, or for the others."""

    node: Node
    hides: bool
    query: Node = field(compare=False)


class Track(NamedTuple):
    """Where a tensor holds the positions, and the masks that have applied to them."""

    layout: Layout
    positions: Index
    masks: tuple[Mask, ...]


class Positions:
    """`caches` are the concatenations that give an attention its keys and its values."""

    def __init__(self, graph: Graph) -> None:
        self.tracks: dict[Node, Track] = {}
        self.caches: set[Node] = set()
        self._index = functools.cache(lambda _axis, size: Index(size))
        self._from_data: set[Node] = set()
        for node in graph.nodes:
            is_data = node.op == "placeholder" and not is_weight(node)
            if is_tensor(node) and (is_data or self._from_data.intersection(node.all_input_nodes)):
                self._from_data.add(node)
            if node.op == "call_function" and is_tensor(node) and (track := self._track(node)):
                self.tracks[node] = track

    def _track(self, node: Node) -> Track | None:
        source: Any = node.args[0] if node.target is operator.getitem else node
        name, shape = _name(source), _shape(node)
        if name.startswith("_scaled_dot_product") and node.args[1] == 0:
            given = arguments_by_name(source.target, source.args, source.kwargs)
            mask = given.get("attn_mask", given.get("attn_bias"))
            q, k, v = source.args[:3]
            return self._attended(shape, q, [k, v], [(mask, True)] if mask else [])
        if name in ("_softmax", "_safe_softmax") and len(shape) == 4 and node.args[1] in (3, -1):
            product, masks = _scores(source.args[0])
            if product is not None:
                q, k = (_of_rank_four(x) for x in product.args)
                values = [user.args[1] for user in _products_after(node)]
                return self._attended(shape, q, [k, *values], masks)
        if name in ("where", "masked_fill") and source.args[name != "where"] not in self.tracks:
            return None  # The model says itself what its padding holds.
        found = [_carried(source, x, self.tracks[x].layout, shape) for x in self._tracked(source)]
        if not found or found[0] is None or len(set(found)) > 1:
            return None
        tracks = [self.tracks[x] for x in self._tracked(source)]
        applied = dict.fromkeys(mask for track in tracks for mask in track.masks)
        return Track(found[0], tracks[0].positions, tuple(applied))

    def _tracked(self, node: Node) -> list[Node]:
        """A product's second operand, as attention's values, has other rows than its result."""
        inputs = node.all_input_nodes[: 1 if _name(node) == "bmm" else None]
        return [x for x in inputs if x in self.tracks]

    def _attended(
        self, shape: list[Any], q: Node, others: list[Any], added: list[tuple[Any, bool]]
    ) -> Track | None:
        if len(_shape(q)) != 4 or _shape(q)[:3] != shape[:3] or shape[2] == 1:
            return None
        texts, positions = self._index(0, shape[0]), self._index(2, shape[2])
        rows: dict[int, Any] = {0: [texts] * (shape[0] != 1), 2: [positions]}
        earlier = self.tracks.get(q)
        masks = [*earlier.masks] if earlier and earlier.layout == layout_of(_shape(q), rows) else []
        ways = [_way_back(x) for x in others]
        if (inputs := _way_back(q)[0]) and inputs == ways[0][0]:
            for node, hides in map(_plainest, added):
                if node in self._from_data and len(own := _shape(node)) == 4:
                    masks += [Mask(node, hides, q)] * (own[0] in (1, shape[0]) and own[3] != 1)
                    self.caches.update(n for _, way in ways for n in way if _joins_positions(n))
        return Track(layout_of(shape, rows), positions, (*dict.fromkeys(masks),)) if masks else None


def _name(node: Any) -> str:
    target = getattr(node, "target", None)
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", ""))


def _shape(node: Node) -> list[Any]:
    return list(map(_torch.expression, value_of(node).shape))


def _carried(node: Node, x: Node, layout: Layout, shape: list[Any]) -> Layout | None:
    """The layout of a result of the node, from that of its operand `x`."""
    name, rows, own = _name(node), row_axes(layout), _shape(x)
    if not isinstance(node.target, _torch.OpOverload):
        return None
    given = arguments_by_name(node.target, node.args, node.kwargs)
    if name == "slice" and not given["start"] and given["step"] == 1 and shape == own:
        return layout
    if name in _RESHAPES:
        return None if "dtype" in given else regrouped(layout, shape)
    if name in _PERMUTATIONS:
        order, a, b = list(range(len(own))), given.get("dim0", 0), given.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
        return tuple(layout[axis] for axis in given.get("dims", order))
    key = next((k for k, v in given.items() if v is x or (isinstance(v, list) and x in v)), "")
    labels = rule(key, own, given) if (rule := rule_for(node.target)) else [None] * len(own)
    if name in ("select", "unbind"):
        places = {axis: axis - (axis > given["dim"] % len(own)) for axis in rows}
    elif len(shape) == len(own) or torch.Tag.pointwise in node.target.tags:
        places = {axis: axis + len(shape) - len(own) for axis in rows}
    else:
        return None
    is_kept = all(
        labels[axis] is not None and shape[at] == own[axis] for axis, at in places.items()
    )
    return layout_of(shape, {at: rows[axis] for axis, at in places.items()}) if is_kept else None


def _way_back(x: Node) -> tuple[set[Node], set[Node]]:
    """The inputs of the linear layers that `x` comes from, and the nodes in between."""
    inputs, way, pending = set(), set(), [x]
    while pending:
        if (node := pending.pop()) in way:
            continue
        way.add(node)
        if (name := _name(node)) in ("mm", "addmm"):
            source: Any = node.args[name == "addmm"]
            while _name(source) in _RESHAPES | _COPIES:
                source = source.args[0]
            inputs.add(source)
        elif name in _ON_THE_WAY or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            pending += node.all_input_nodes
    return inputs, way


def _joins_positions(node: Node) -> bool:
    return _name(node) == "cat" and node.args[1:] in ((2,), (-2,)) and len(_shape(node)) == 4


def _of_rank_four(x: Any) -> Any:
    return x.args[0] if _name(x) in _RESHAPES and len(_shape(x)) == 3 else x


def _products_after(softmax: Node) -> list[Node]:
    users = list(softmax.users)
    while len(users) == 1 and _name(users[0]) in _RESHAPES | _COPIES:
        users = list(users[0].users)
    return [user for user in users if _name(user) == "bmm"]


def _scores(x: Any, steps: int = 8) -> tuple[Any, list[tuple[Any, bool]]]:
    """The product of queries and keys that a softmax's input is made from, and what masks it."""
    if (name := _name(x)) == "bmm" or not steps:
        return x if steps else None, []
    operands = x.args[:2] if name == "add" else x.args[:1] if isinstance(x, Node) else ()
    is_plain = name in ("add", "mul", "div", "masked_fill", *_RESHAPES, *_COPIES)
    for place, operand in enumerate(operands if is_plain else ()):
        product, masks = _scores(operand, steps - 1)
        if product is not None:
            is_low = name == "masked_fill" and _is_low(x.args[2])
            other = x.args[1 - place] if name == "add" or is_low else None
            # A bias hides nothing, so of several terms only the last is taken for the mask.
            return product, [(other, True)] if isinstance(other, Node) else masks
    return None, []


def _is_low(x: Any) -> bool:
    number = x.args[0] if _name(x) == "scalar_tensor" else x
    return isinstance(number, int | float) and number <= _LOW


def _plainest(mask: tuple[Any, bool]) -> tuple[Node, bool]:
    """Each attention makes numbers of the same booleans anew."""
    node, hides = mask
    while True:
        is_same = _name(node) in ("alias", "clone", "expand") and _shape(node.args[0]) == _shape(
            node
        )
        if is_same:
            node = node.args[0]
        elif _name(node) == "where" and _is_low(node.args[2]) and _is_zero(node.args[1]):
            return node.args[0], False
        else:
            return node, hides


def _is_zero(x: Any) -> bool:
    return _name(x) == "scalar_tensor" and x.args[0] == 0
