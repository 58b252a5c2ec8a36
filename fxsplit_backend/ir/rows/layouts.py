"""Where a tensor holds its rows, and how that carries through each operation."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.schema import ELEMENTWISE
from fxsplit_backend.ir.value import Size, Value, credit


@dataclass(frozen=True, eq=False)
class Index:
    """Numbers rows: the texts of a batch, or their positions."""

    size: Any


#: For each axis, the factors that it is the flattened form of. Each is an `Index` or a size.
Layout = tuple[tuple[Any, ...], ...]
#: For one operand: by each axis of the result, the operand's axis that runs along with it.
AxisMap = Mapping[int, int]


def layout_of(shape: Sequence[Any], rows: Mapping[int, Sequence[Any]]) -> Layout:
    """`rows` has the factors of the axes that hold rows."""
    return tuple(_tidy(rows.get(axis, [size])) for axis, size in enumerate(shape))


def _tidy(factors: Sequence[Any]) -> tuple[Any, ...]:
    runs = itertools.groupby(factors, lambda factor: isinstance(factor, int))
    joined = (f for is_number, run in runs for f in ([math.prod(run)] if is_number else run))
    return tuple(factor for factor in joined if factor != 1)


def row_axes(layout: Layout) -> dict[int, tuple[Any, ...]]:
    return {a: fs for a, fs in enumerate(layout) if any(isinstance(f, Index) for f in fs)}


def size_of(factor: Any, sizes: Mapping[Index, Size] | None = None) -> Any:
    return (sizes or {}).get(factor, factor.size) if isinstance(factor, Index) else factor


def shape_of(layout: Layout, sizes: Mapping[Index, Size]) -> list[Size]:
    """With other sizes for its indices."""
    return [shapes.product(size_of(factor, sizes) for factor in axis) for axis in layout]


def regrouped(layout: Layout, shape: Sequence[Any]) -> Layout | None:
    """After a reshape, or before one. None if that cuts an index in two, or may do so."""
    rest, sizes = list(_tidy([factor for axis in layout for factor in axis])), list(shape)
    front = _take_axes(rest, sizes)
    rest.reverse()
    sizes.reverse()
    back = [axis[::-1] for axis in _take_axes(rest, sizes)]
    if len(sizes) > 1 or (rest and not sizes):
        return None
    found = (*front, *[tuple(rest[::-1])] * len(sizes), *back[::-1])
    return layout_of(shape, row_axes(found))


def _take_axes(factors: list[Any], sizes: list[Any]) -> list[tuple[Any, ...]]:
    """Removes leading sizes, with the factors that make them up, for as long as those are clear."""
    axes = []
    while sizes:
        taken, rest, size = [], list(factors), sizes[0]
        while size != 1 and rest:
            own = size_of(factor := rest[0])
            are_numbers = isinstance(own, int) and isinstance(size, int) and own * size > 0
            if own == size or (are_numbers and size % own == 0):
                taken.append(rest.pop(0))
                size = 1 if own == size else size // own
            elif are_numbers and factor is own and own % size == 0:
                taken.append(size)
                rest[0], size = own // size, 1
            else:
                break
        if size != 1:
            break
        axes.append(tuple(taken))
        factors[:], sizes[:] = rest, sizes[1:]
    return axes


# The rules. Each gives the axes of the result along which every position is computed on its own,
# and a map for each leading operand. Any further operand is needed whole.

_Rule = Callable[[Value], tuple[set[int], list[AxisMap]]]


def _aligned(x: Value, result: Value, axes: set[int]) -> AxisMap:
    """Without the axes along which `x` is broadcast."""
    pairs = ((axis, axis - result.rank + x.rank) for axis in axes)
    return {axis: own for axis, own in pairs if own >= 0 and x.shape[own] != 1}


def _all_but(value: Value, axes: Sequence[int], count: int) -> tuple[set[int], list[AxisMap]]:
    free = set(range(value.rank)).difference(axes)
    return free, [_aligned(x, value, free) for x in value.inputs[:count]]


def _through(axes: AxisMap) -> tuple[set[int], list[AxisMap]]:
    return set(axes), [axes]


def _reduction(value: Value) -> tuple[set[int], list[AxisMap]]:
    kept = [axis for axis in range(value.inputs[0].rank) if axis not in value.attrs["axes"]]
    return _through({axis: axis for axis in kept} if value.attrs["keep"] else dict(enumerate(kept)))


def _take(value: Value) -> tuple[set[int], list[AxisMap]]:
    (x, index), at = value.inputs, value.attrs["axis"]
    return _through({a + (index.rank - 1) * (a > at): a for a in range(x.rank) if a != at})


def _matmul(value: Value) -> tuple[set[int], list[AxisMap]]:
    (a, b), free = value.inputs, set(range(value.rank - 1))
    return free, [_aligned(a, value, free), _aligned(b, value, free - {value.rank - 2})]


def _attention(value: Value) -> tuple[set[int], list[AxisMap]]:
    """Each query needs its own row of the mask, and all keys."""
    masks = [_aligned(mask, value, {2}) for mask in value.inputs[4:]]
    return {2}, [{2: 2}, {}, {}, {}, *masks]


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ELEMENTWISE, lambda v: _all_but(v, (), len(v.inputs))),
    **_each("slice softmax log_softmax cumsum", lambda v: _all_but(v, [v.attrs["axis"]], 1)),
    **_each("normalize rms_norm", lambda v: _all_but(v, v.attrs["axes"], 1)),
    **_each("sum mean prod amax amin", _reduction),
    "expand": lambda v: _all_but(v, (), 1),
    "concat": lambda v: _all_but(v, [v.attrs["axis"]], len(v.inputs)),
    "permute": lambda v: _through(dict(enumerate(v.attrs["order"]))),
    "take": _take,
    "matmul": _matmul,
    "attention": _attention,
}


def operand_layouts(value: Value, layout: Layout) -> list[Layout | None] | None:
    """From the result's. None if a row of the result needs other rows too.

    An operand that is the same for all rows has None. One may also lack some of the indices.
    """
    found: list[Layout | None]
    if value.op == "reshape":
        found = [regrouped(layout, value.inputs[0].shape)]
        return [*found, None] if found[0] else None
    rows = row_axes(layout)
    free, maps = _RULES[value.op](value) if value.op in _RULES else (set(), [])
    if not free.issuperset(rows):
        return None
    own = [{axes[a]: factors for a, factors in rows.items() if a in axes} for axes in maps]
    found = [layout_of(x.shape, r) if r else None for x, r in zip(value.inputs, own, strict=False)]
    return found + [None] * (len(value.inputs) - len(found))


def result_layout(value: Value, position: int, layout: Layout) -> Layout | None:
    """From that of one operand. None if the operation does not keep its rows apart."""
    if value.op == "reshape":
        return regrouped(layout, value.shape)
    maps = _RULES[value.op](value)[1] if value.op in _RULES else []
    axes = {own: axis for axis, own in maps[position].items()} if position < len(maps) else {}
    if not axes.keys() >= (rows := row_axes(layout)).keys():
        return None
    return layout_of(value.shape, {axes[own]: factors for own, factors in rows.items()})


def rebuilt(value: Value, inputs: Sequence[Value], shape: Sequence[Size]) -> Value:
    """The same operation on other rows."""
    if value.op in ("reshape", "expand"):
        new: Value = getattr(shapes, value.op)(inputs[0], shape)
    elif value.op == "permute":
        new = shapes.permute(inputs[0], value.attrs["order"])
    else:
        new = Value(value.op, inputs, value.kind, shape, **value.attrs)
    credit(new, value.origins)
    return new


def weights_in(value: Value) -> int:
    """If it is a linear layer's product, the multiplications that it makes for each row."""
    sizes: Any = value.inputs[1].shape if value.op == "matmul" else ()
    return math.prod(sizes) if len(sizes) == 2 and shapes.is_fixed(sizes) else 0
