"""Heads that arrive in parts: attention on meta tensors, and RMS norm as most models write it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend.graph.values import is_tensor, value_of
from fxsplit_backend.targets.cudnn import heads
from fxsplit_backend.targets.cudnn.pattern import Action, arguments, sizes

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)

#: The nodes, with the result last, and a function that gives their action or raises `Unfit`.
Parts = tuple[tuple[Node, ...], Callable[[], Action]]


class _Mismatch(Exception):
    pass


class _Walk:
    """Collects the nodes of a composite."""

    def __init__(self, start: Node) -> None:
        self.nodes = {start}

    def take(self, node: Any, *targets: Any) -> Any:
        """The first argument of `node`, which must call one of `targets`."""
        _expect(isinstance(node, Node) and node.target in targets)
        self.nodes.add(node)
        return node.args[0]

    def skip(self, node: Node, *targets: Any) -> Any:
        return self.take(node, *targets) if node.target in targets else node

    def user(self, node: Node, *targets: Any) -> Node:
        _expect(len(node.users) == 1)
        self.take(user := next(iter(node.users)), *targets)
        return user

    def before_widening(self, node: Node) -> Any:
        widens = _only_casts(node) and value_of(node).dtype == torch.float32
        return self.take(node, node.target) if widens else node

    def after_narrowing(self, node: Node, dtype: torch.dtype) -> Node:
        if value_of(node).dtype != dtype:
            node = self.user(node, aten._to_copy.default)
            _expect(_only_casts(node) and value_of(node).dtype == dtype)
        return node

    def ending_in(self, result: Node) -> tuple[Node, ...]:
        inner = self.nodes - {result}
        _expect(all(self.nodes.issuperset(node.users) for node in inner))
        return (*sorted(inner), result)


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _only_casts(node: Node) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    source = value_of(node.all_input_nodes[0])
    return bool(source.is_floating_point() and source.device == value_of(node).device)


def _attention(softmax: Node) -> Parts:
    """torch's own definition of `scaled_dot_product_attention`, from its softmax outwards."""
    walk = _Walk(softmax)
    scores, dim, *_ = arguments(softmax)
    _expect(dim == -1)
    bias = None
    if scores.target is aten.add.Tensor:
        _expect(not scores.kwargs and isinstance(scores.args[1], Node))
        scores, bias = walk.take(scores, aten.add.Tensor), scores.args[1]
    product = walk.take(scores, *_RESHAPES)
    walk.take(product, aten.bmm.default)
    left, right = (_unbatched(walk, operand) for operand in product.args)
    query = walk.before_widening(walk.take(left, aten.mul.Scalar))
    transposed = walk.take(right, aten.mul.Scalar)
    key = _ungrouped(walk, walk.take(transposed, aten.transpose.int))
    _expect(transposed.args[1:] == (-2, -1))
    factors = [left.args[1], right.args[1]]
    _expect(all(isinstance(factor, float) for factor in factors))

    weights = walk.user(walk.user(softmax, aten.expand.default), *_RESHAPES)
    mixing = walk.user(weights, aten.bmm.default)
    _expect(mixing.args[0] is weights)
    value = _ungrouped(walk, _unbatched(walk, mixing.args[1]))
    result = walk.after_narrowing(walk.user(mixing, *_RESHAPES), value_of(query).dtype)
    _expect(sizes(result) == (*sizes(query)[:-1], sizes(value)[-1]))
    _expect(sizes(softmax) == sizes(scores) == (*sizes(query)[:-1], sizes(key)[-2]))
    causal = bias is not None and _is_causal(walk, bias, sizes(scores)[-2:])
    mask, scale = None if causal else bias, math.prod(factors)
    return walk.ending_in(result), lambda: heads.attention(
        query, key, value, mask, 0, causal, scale
    )


def _unbatched(walk: _Walk, operand: Any) -> Any:
    """What `matmul` was given, before it folded the leading dimensions into one."""
    expanded = walk.skip(walk.take(operand, *_RESHAPES), aten.clone.default)
    source = walk.take(expanded, aten.expand.default)
    _expect(sizes(source) == sizes(expanded) and sizes(source)[-2:] == sizes(operand)[-2:])
    return source


def _ungrouped(walk: _Walk, node: Node) -> Any:
    """Keys or values, before each head was repeated for its group of queries."""
    trial = _Walk(node)
    try:
        expanded = trial.skip(trial.take(node, *_RESHAPES), aten.clone.default)
        unsqueezed = trial.take(expanded, aten.expand.default)
        source = trial.take(unsqueezed, aten.unsqueeze.default)
        _expect(unsqueezed.args[1] == 2 and len(sizes(source)) == len(sizes(node)) == 4)
        _expect(sizes(expanded)[:2] == sizes(source)[:2] and sizes(source)[2:] == sizes(node)[2:])
        _expect(sizes(source)[0] == sizes(node)[0])
    except _Mismatch:
        return walk.before_widening(node)
    walk.nodes |= trial.nodes
    return walk.before_widening(source)


def _is_causal(walk: _Walk, mask: Node, shape: tuple[Any, ...]) -> bool:
    trial = _Walk(mask)
    try:
        triangle = trial.take(mask, aten.where.self)
        trial.take(trial.take(triangle, aten.tril.default), aten.ones.default)
        fills = [trial.take(fill, aten.scalar_tensor.default) for fill in mask.args[1:]]
        _expect(fills == [0, -math.inf] and arguments(triangle)[1] == 0 and sizes(mask) == shape)
    except _Mismatch:
        return False
    walk.nodes |= trial.nodes
    return True


def _rms_norm(rsqrt: Node) -> Parts:
    """`x * rsqrt(mean(x ** 2) + epsilon) * weight`, with the casts to float32 and back."""
    walk = _Walk(rsqrt)
    shifted: Any = rsqrt.args[0]
    mean = walk.take(shifted, aten.add.Scalar, aten.add.Tensor)
    squares = walk.take(mean, aten.mean.dim)
    wide = walk.take(squares, aten.pow.Tensor_Scalar)
    _, epsilon, alpha = arguments(shifted)
    _, dims, keepdim, dtype = arguments(mean)
    _expect(squares.args[1] == 2 and alpha == 1 and keepdim and dtype is None)
    _expect(isinstance(epsilon, float) and list(dims or ()) in ([-1], [len(sizes(wide)) - 1]))
    x = walk.before_widening(wide)
    result = walk.user(rsqrt, aten.mul.Tensor)
    _expect(set(result.args) == {wide, rsqrt})
    if any(user.target is aten._to_copy.default for user in result.users):
        result = walk.after_narrowing(result, value_of(x).dtype)
    scaled = walk.user(result, aten.mul.Tensor)
    weight = next((node for node in scaled.all_input_nodes if node is not result), None)
    _expect(weight is not None and is_tensor(weight) and sizes(weight) == sizes(x)[-1:])
    nodes = walk.ending_in(walk.after_narrowing(scaled, value_of(x).dtype))
    return nodes, lambda: heads.norm("rmsnorm", x, weight, epsilon=epsilon)


_COMPOSITES: dict[Any, Callable[[Node], Parts]] = {
    aten._safe_softmax.default: _attention,
    aten.rsqrt.default: _rms_norm,
}


def composite_around(node: Node) -> Parts | None:
    try:
        return _COMPOSITES[node.target](node) if node.target in _COMPOSITES else None
    except _Mismatch:
        return None
