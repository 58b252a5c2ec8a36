"""Rewrites that keep a program's meaning and make the engines faster. Each is a row of `_TABLE`."""

from collections.abc import Callable, Hashable

from fxsplit_backend.targets.ir import shapes
from fxsplit_backend.targets.ir.program import Program
from fxsplit_backend.targets.ir.rules.layers import matmul
from fxsplit_backend.targets.ir.value import Value

Users = dict[Value, list[Value | None]]


def simplify(program: Program) -> None:
    for rewrite in _TABLE:
        merge_duplicates(program)
        users = program.users()
        program.rewrite(lambda value: rewrite(value, users))  # noqa: B023
    merge_duplicates(program)


def merge_duplicates(program: Program) -> None:
    """Compute equal work once, such as the mask that every layer builds again."""
    first: dict[Hashable, Value] = {}
    program.rewrite(lambda value: first.setdefault(_key(value), value))


def _key(value: Value) -> Hashable:
    if value.op == "empty":
        return value
    if value.op != "constant":
        return value.op, value.kind, value.inputs, tuple(value.attrs.items())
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


_TABLE: tuple[Callable[[Value, Users], Value | None], ...] = (_unflattened_product,)
