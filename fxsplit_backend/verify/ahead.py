"""Makes up calls of other kinds of shape, so that a warm-up checks them before requests do."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.graph.batch import independent_batch
from fxsplit_backend.graph.other_sizes import OtherSizes, Point
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import CACHE, acts_on_the_world, is_weight, tensors_of, value_of
from fxsplit_backend.kv_cache.nodes import is_a_step
from fxsplit_backend.targets.build import Example
from fxsplit_backend.verify.rows import laid_out_like
from fxsplit_backend.verify.schedule import CheckSchedule
from fxsplit_backend.verify.side_by_side import generators_of

#: The FLOPs of all the calls: for each node, since compiling takes time by the node, and at most.
_WORK_PER_NODE, _MOST_WORK = 5e8, 4e11
#: A call may take this many bytes, or as many as the real one.
_MEMORY = 256 << 20


def calls_of_other_shapes(
    example: Example, schedule: CheckSchedule, *, batches: bool = True
) -> Iterator[Example]:
    """Calls, made of `example`'s values, whose sizes have traits that `schedule` has not seen.

    They are few, the cheapest come first, and the host has a result for each. A KV cache's step
    gets its lengths before its batches, since its engine may be for a batch of one. Without
    `batches`, all have the batch of `example`.
    """
    if not _can_be_made_up(example):
        return
    graph = example.module.graph
    space = OtherSizes(graph, example.args)
    room = max(_MEMORY, space.memory(space.seen))
    wanted = {p: traits for p in space.points() if (traits := schedule.unseen(space.sizes(p)))}
    work = {p: space.work(p) for p in wanted if space.memory(p) <= room}
    rounds = [list(work)] if batches else []
    if not batches or (is_a_step(graph) and ChangingSizes(graph).is_single(example.args)):
        rounds.insert(0, [p for p in work if not any(_beyond(p, [space.seen], space.is_batch))])
    # If its rows are independent, another batch cannot make the host raise.
    has_rows = bool(wanted) and independent_batch(graph) is not None
    risky = [not (has_rows and is_batch) for is_batch in space.is_batch]
    budget, good = min(_MOST_WORK, _WORK_PER_NODE * len(graph.nodes)), [space.seen]
    covered: set[Hashable] = set()
    for points in rounds:
        while plan := _cover(space, {p: wanted[p] - covered for p in points}, work, budget):
            for point in plan:
                budget -= work[point]
                call = _resized(example, space, point)
                is_safe = any(not any(_beyond(point, [other], risky)) for other in good)
                if not is_safe and _raises(call):
                    points = _without_the_like_of(point, points, _beyond(point, good, risky))
                    break
                good.append(point)
                covered |= wanted[point]
                yield call


def _can_be_made_up(example: Example) -> bool:
    """Not on a GPU, where a bad index ends the process's use of the device, and not for a graph
    that draws random numbers or has another effect."""
    graph = example.module.graph
    if not ChangingSizes(graph).places or generators_of(example.module):
        return False
    for node in graph.find_nodes(op="placeholder"):
        value = value_of(node)
        for tensor in tensors_of(node):
            if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
                return False
            is_fixed = all(isinstance(_torch.expression(size), int) for size in tensor.shape)
            if tensor is not value or (is_weight(node) and not is_fixed):
                return False
    pairs = zip(graph.find_nodes(op="placeholder"), example.args, strict=True)
    is_empty = any(torch.is_tensor(x) and not x.numel() and CACHE not in n.meta for n, x in pairs)
    return not is_empty and not any(map(acts_on_the_world, graph.nodes))


def _cover(
    space: OtherSizes, traits: dict[Point, set[Hashable]], work: dict[Point, float], budget: float
) -> list[Point]:
    """Takes the point with the most new traits for its work, until none is left within `budget`."""
    plan = []
    while traits := {p: new for p, new in traits.items() if new and work[p] <= budget}:
        best = next(
            filter(space.allowed, sorted(traits, key=lambda p: work[p] / len(traits[p]))), None
        )
        if best is None:
            break
        plan.append(best)
        budget -= work[best]
        traits = {p: new - traits[best] for p, new in traits.items()}
    return sorted(plan, key=work.__getitem__)


def _beyond(point: Point, others: Sequence[Point], counted: Sequence[bool]) -> list[int]:
    """For each size that is `counted`, 1 if it is above those of all `others`, or -1 if below."""
    columns = zip(point, zip(*others, strict=True), counted, strict=True)
    return [counts * ((n > max(known)) - (n < min(known))) for n, known, counts in columns]


def _without_the_like_of(bad: Point, points: Sequence[Point], sides: Sequence[int]) -> list[Point]:
    """Drops the points that go at least as far as `bad` in each size in which it went beyond."""
    if not any(sides):
        return [point for point in points if point != bad]
    return [
        p for p in points if any((a - b) * s < 0 for a, b, s in zip(p, bad, sides, strict=True))
    ]


def _raises(call: Example) -> bool:
    try:
        call.on_host()
    except (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError, MemoryError):
        return True
    return False


def _resized(example: Example, space: OtherSizes, point: Point) -> Example:
    args: list[Any] = []
    placeholders = example.module.graph.find_nodes(op="placeholder")
    for node, arg in zip(placeholders, example.args, strict=True):
        traced = value_of(node)
        if isinstance(traced, torch.SymInt):
            arg = space.value(_torch.expression(traced), point)
        elif isinstance(traced, torch.Tensor) and not is_weight(node):
            terms = list(map(_torch.expression, traced.shape))
            shape = [space.value(term, point) for term in terms]
            changing = [axis for axis, term in enumerate(terms) if not isinstance(term, int)]
            arg = laid_out_like(arg, _tiled(arg.detach(), shape, changing))
        args.append(arg)
    return Example(example.module, args, example.frozen)


def _tiled(tensor: torch.Tensor, shape: Sequence[int], changing: Sequence[int]) -> torch.Tensor:
    """Cropped or repeated to `shape`. Each repeat of the first axis is rotated along another, since
    equal rows would hide an engine that confuses them."""
    for axis in reversed(changing):
        size, count = shape[axis], tensor.shape[axis]
        along = changing[-1] or (tensor.dim() - 1 if tensor.is_floating_point() else 0)
        if size <= count:
            tensor = tensor.narrow(axis, 0, size)
        else:
            shifts = range(-(-size // count))
            repeats = [tensor.roll(n, along) if along and not axis else tensor for n in shifts]
            tensor = torch.cat(repeats, axis).narrow(axis, 0, size)
    return tensor
