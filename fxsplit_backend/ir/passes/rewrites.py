"""Rewrites that keep a program's meaning and make the engines faster. Each is a row of a table."""

import itertools
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.passes import Pass, run_passes
from fxsplit_backend.ir.passes.convolutions import fold_into_convolutions
from fxsplit_backend.ir.passes.masks import narrow_masks
from fxsplit_backend.ir.passes.recognise import recognise
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.rules.layers import matmul
from fxsplit_backend.ir.value import Value, array_of, constant, credit, where

Users = dict[Value, list[Value | None]]


def simplify(program: Program, fewer_rows: Mapping[str, Pass]) -> None:
    """The passes for `fewer_rows` need the layers recognised, and not yet joined."""
    for name, rewrite in {**_RECOGNISING, **fewer_rows, **_JOINING}.items():
        run_passes(program, {"merge_duplicates": merge_duplicates, name: rewrite})
    merge_duplicates(program)


def merge_duplicates(program: Program) -> None:
    """Compute equal work once, such as the mask that every layer builds again."""
    first: dict[Hashable, Value] = {}
    program.rewrite(lambda value: first.setdefault(_key(value), value))


def _key(value: Value) -> Hashable:
    if value.op in ("empty", "shared"):
        return value
    if value.op != "constant":
        return value.op, value.kind, value.fixed_sizes, value.inputs, tuple(value.attrs.items())
    array = value.attrs["array"]
    contents = array.tobytes() if array.size <= 1 << 14 else (array.ctypes.data, array.strides)
    return array.dtype, array.shape, contents


def _alone(value: Value, users: Users) -> bool:
    return len(users.get(value, ())) <= 1


def _unflattened_product(value: Value, users: Users) -> Value | None:
    """Tracing flattens the batch axes round each product. Engines fuse more without that."""
    if value.op != "reshape" or value.rank < 3:
        return None
    inner, bias = value.inputs[0], None
    if inner.op == "add" and inner.inputs[1].rank == 1 and _alone(inner, users):
        if inner.inputs[0].shape[-1:] != inner.shape[-1:]:  # The bias stretches the product.
            return None
        inner, bias = inner.inputs
    if inner.op != "matmul" or not _alone(inner, users) or value.shape[-1] != inner.shape[-1]:
        return None
    a, b = inner.inputs
    if inner.rank == 2:
        product = matmul(shapes.reshape(a, [*value.shape[:-1], a.shape[-1]]), b)
    elif value.shape[-2] == inner.shape[-2] and a.rank == b.rank == 3:
        a, b = (shapes.reshape(x, [*value.shape[:-2], *x.shape[-2:]]) for x in (a, b))
        product = matmul(a, b)
    else:
        return None
    product.origins = inner.origins
    return product if bias is None else product + bias


def _as_linear(value: Value | None, users: Users) -> tuple[Value, np.ndarray, Value | None] | None:
    """Input, weight and bias, if `value` is a whole linear layer with constants for both."""
    if value is None:
        return None
    product, bias = value, None
    if _adds_bias(value):
        product, bias = value.inputs
        if not _alone(product, users):
            return None
    elif _alone(value, users) and any(map(_adds_bias, users.get(value, ()))):
        return None
    if product.op != "matmul" or product.inputs[1].rank != 2:
        return None
    weight = array_of(product.inputs[1])
    return None if weight is None else (product.inputs[0], weight, bias)


def _adds_bias(value: Value | None) -> bool:
    if value is None or value.op != "add" or value.inputs[0].op != "matmul":
        return False
    product, bias = value.inputs
    return array_of(bias) is not None and bias.shape == product.shape[-1:]


def _late_zeros(value: Value, users: Users) -> Value | None:
    """Attention's zeros for rows that see nothing cost no extra pass after the projection."""
    x, weight, bias = _as_linear(value, users) or (value, None, None)
    if weight is None or x.op != "reshape" or x.inputs[0].attrs.get("order") != (0, 2, 1, 3):
        return None
    choice = x.inputs[0].inputs[0]
    if choice.op != "where" or choice.inputs[2].shape != choice.shape:
        return None
    blind, zero, attended = choice.inputs
    batch, _, rows, _ = attended.shape
    fits = blind.rank == 4 and blind.shape[1] == blind.shape[3] == 1
    if not fits or x.shape[:-1] != (batch, rows) or not np.isfinite(weight.sum()):
        return None
    if zero.rank or array_of(zero) != 0:
        return None
    heads = shapes.reshape(shapes.permute(attended, (0, 2, 1, 3)), x.shape)
    projected = matmul(heads, constant(weight))
    blind = shapes.reshape(blind, [blind.shape[0], blind.shape[2], 1])
    return where(blind, 0.0, projected) if bias is None else where(blind, bias, projected + bias)


def _join_products(program: Program) -> None:
    """Small linear layers on one input, such as query, key and value, become one."""
    users = program.users()
    siblings: dict[Hashable, list[tuple[Value, np.ndarray, Value | None]]] = {}
    for value in users:
        if linear := _as_linear(value, users):
            x, weight, bias = linear
            siblings.setdefault((x, bias is None), []).append((value, weight, bias))
    places: dict[Value, tuple[list[Value], int]] = {}
    for group in siblings.values():
        if len(group) > 1 and sum(weight.size for _, weight, _ in group) <= _MAX_JOINED:
            joined = [constant(np.concatenate([weight.T for _, weight, _ in group]).T)]
            if biases := [bias.attrs["array"] for *_, bias in group if bias is not None]:
                joined.append(constant(np.concatenate(biases)))
            joined[0].origins = tuple(name for value, *_ in group for name in value.origins)
            starts = itertools.accumulate((weight.shape[1] for _, weight, _ in group), initial=0)
            places.update((v, (joined, at)) for (v, *_), at in zip(group, starts, strict=False))

    def part(value: Value) -> Value | None:
        if value not in places:
            return None
        (weight, *bias), start = places[value]
        whole = matmul((value.inputs[0] if bias else value).inputs[0], weight)
        whole = whole + bias[0] if bias else whole  # Its copies merge as duplicates.
        credit(whole, weight.origins)
        return shapes.narrow(whole, value.rank - 1, start, start + value.shape[-1])

    program.rewrite(part)


#: Joining copies the weights, and past this many elements it measures as no gain.
_MAX_JOINED = 1 << 20


def _each_value(rewrite: Callable[[Value, Users], Value | None]) -> Pass:
    def run(program: Program) -> None:
        users = program.users()
        program.rewrite(lambda value: rewrite(value, users))

    return run


_RECOGNISING: dict[str, Pass] = {
    "unflatten_products": _each_value(_unflattened_product),
    "recognise": recognise,
    "narrow_masks": narrow_masks,
    "fold_into_convolutions": fold_into_convolutions,
}
_JOINING: dict[str, Pass] = {
    "late_zeros": _each_value(_late_zeros),
    "join_products": _join_products,
}
