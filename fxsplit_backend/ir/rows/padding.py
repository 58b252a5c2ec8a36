"""Decides for each grid whether its padding can be left out."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Padding, Program
from fxsplit_backend.ir.rows import layouts
from fxsplit_backend.ir.rows.attention import Attention, Users, attentions_in
from fxsplit_backend.ir.rows.grids import Grid, Needs, downstream, grids_of, sources_of
from fxsplit_backend.ir.rows.magnitudes import Magnitudes, Unbounded
from fxsplit_backend.ir.rows.needed import needed_rows, open_keys
from fxsplit_backend.ir.rows.packing import Packer
from fxsplit_backend.ir.value import INT, Value, credit, in_order, number_of

#: Packing must reach more than this share of a grid's linear layers, which keys and values alone
#: do not, to pay for its copies and its engine.
_LEAST_SHARE = 1 / 2
#: The exponential of a score this far below another is 0 in float32.
_GAP = 128
#: For the report alone: a mask that is this low marks padding.
_LOW = -9e3
#: Each grid costs a few walks over the program, so only the largest are tried.
_MOST_GRIDS = 4
#: The elements of a constant that is kept for the report's figure.
_MOST_KEPT = 1 << 20


def skip_padding(program: Program, packs: Callable[[Padding], bool]) -> None:
    """Sets `program.padding`, and packs the padding away if `packs` says so of that."""
    found: list[Padding] = []
    tried: set[Value] = set()
    while len(found) < _MOST_GRIDS:
        users = program.users()
        attentions = {each.result: each for each in attentions_in(users)}
        grids = [
            g for g in grids_of(users, attentions) if _work(g.layouts) and _masks(g, attentions)
        ]
        if not (grids := [grid for grid in grids if tried.isdisjoint(grid.operands)]):
            break
        tried.update((grid := max(grids, key=lambda g: _work(g.layouts))).operands)
        padding, pack = _judge(program, grid, users, attentions)
        if pack is not None and packs(padding):
            pack()
            tried.update(set(program.values()).difference(users))
            padding = dataclasses.replace(padding, is_packed=True)
        found.append(padding)
    if found:
        best = max(found, key=lambda each: (each.is_packed, each.can_pack))
        masks: dict[int, float | None] = {}
        alike = (each for each in found if each.can_pack == best.can_pack)
        for at, number in (mask for each in alike for mask in each.masks.items()):
            masks[at] = number if masks.get(at, number) == number else None
        program.padding = dataclasses.replace(best, masks=masks)


def _work(values: Mapping[Value, object]) -> int:
    return sum(map(layouts.weights_in, values))


def _masks(grid: Grid, attentions: Mapping[Value, Attention]) -> list[Value]:
    """Those that may mark its padding, since they depend on an argument."""
    own = (
        a
        for a in attentions.values()
        if grid.holds(a.v) or (grid.holds(a.q) and _extends(a.v, grid))
    )
    return [
        mask for mask in dict.fromkeys(a.mask for a in own) if mask is not None and sources_of(mask)
    ]


def _extends(cache: Value, grid: Grid) -> bool:
    cache = shapes.before_reshaping(cache)
    return cache.op == "concat" and cache.inputs[-1] in grid.layouts


def _judge(
    program: Program, grid: Grid, users: Users, attentions: Mapping[Value, Attention]
) -> tuple[Padding, Callable[[], None] | None]:
    """What there is to say of a grid, and the function that packs it, if it can be."""
    masks, total = _masks(grid, attentions), _work(grid.layouts)
    sources = {x: None for mask in masks for x in sources_of(mask)}
    # Relative positions are no sign of padding.
    telling = [x for x in sources if x.shape != (grid.positions.size,) * 2] or sources
    behind = set(in_order(masks))
    positions = {x.attrs["position"]: _compared_with(x, users, behind) for x in telling}
    needs = Needs(grid, users, attentions, [*program.results, *program.assertions])
    real = open_keys(grid, masks, _LOW)
    padding = Padding(positions, _alone(program, [real], needs.later), _work(needs.packed) / total)
    if padding.share <= _LEAST_SHARE or not needs.masked:
        freer = Needs(grid, users, attentions, program.assertions)
        if (share := _work(freer.packed) / total) > _LEAST_SHARE and freer.masked:
            return dataclasses.replace(padding, share=share, obstacle="result"), None
        products = [v for v in users if layouts.weights_in(v) and freer.whole.get(v) is not None]
        cause = freer.whole[products[-1]] if products else masks[0]
        return _kept(padding, "reader", cause), None
    bounds = Magnitudes(downstream(users, set(needs.packed)), attentions)
    try:
        bounds.bound([*needs.packed, *(attention.result for attention in needs.masked)])
        if late := [each for each in bounds.attentions if each.mask in needs.later]:
            raise Unbounded(late[0].result)
    except Unbounded as error:
        return _kept(padding, "values", error.value), None

    low = -(4 * bounds.score + 2 * _GAP)
    both = _alone(program, [real, open_keys(grid, masks, low)], needs.later)

    def pack() -> None:
        needed = needed_rows(program, grid, needs, bounds, low, users)
        credit(needed, masks[0].origins)
        Packer(grid, needed).rewrite(program, needs, attentions)

    return dataclasses.replace(padding, real=both), pack


def _compared_with(x: Value, users: Users, among: set[Value]) -> float | None:
    """The one integer that these values test `x` for, if they do nothing else with it."""
    found = set[float | None]()
    for user in (u for u in users[x] if u is not None and u in among and u.op != "dim"):
        if user.op in ("reshape", "permute", "expand"):
            found.add(_compared_with(user, users, among))
        else:
            found.add(number_of(user.inputs[1]) if user.op == "eq" and x.kind is INT else None)
    return found.pop() if len(found) == 1 else None


def _kept(padding: Padding, obstacle: str, cause: Value | None) -> Padding:
    node = cause.origins[0] if cause is not None and cause.origins else None
    return dataclasses.replace(padding, share=0.0, obstacle=obstacle, node=node)


def _alone(program: Program, values: Sequence[Value], later: set[Value]) -> Program | None:
    """A program for these values that later passes do not change. None if it would take layers."""
    copies: dict[Value, Value] = {}
    for x in in_order(values):
        array = x.attrs.get("array")
        if x in later or x.op == "largest" or (array is not None and array.size > _MOST_KEPT):
            return None
        attrs = x.attrs if array is None else {**x.attrs, "array": array.copy()}
        copies[x] = Value(x.op, [copies[y] for y in x.inputs], x.kind, (), **attrs)
    return Program(list(program.arguments), [copies[value] for value in values], [])
