"""Cuts a call down to a few rows of its batch, so that checking it costs the host little."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend._torch.host import once_per_module
from fxsplit_backend.graph.batch import Batch, Rows, independent_batch
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import value_of
from fxsplit_backend.targets.build import Example, Results
from fxsplit_backend.verify.scan import data_inputs, is_flat, sample_of, scanned_results, total_of
from fxsplit_backend.verify.schedule import BY_ROWS, VALUES

#: One row in so many is checked.
_STEP = 16
#: Its multiples spread evenly over [0, 1), whichever of them are taken.
_GOLDEN = (5**0.5 - 1) / 2


def some_rows(example: Example, results: Results, why: str) -> tuple[Example, Results]:
    """The call and an engine's results for a few of its rows, which are others each time.

    Returns its arguments if the rows may depend on each other, or if a check for the reason `why`
    has to see them all.
    """
    if why not in BY_ROWS:
        return example, results
    sizes = _sizes_of(example.module)
    if not sizes.places or (sizes.batches and sizes.is_single(example.args)):  # It needs no proof.
        return example, results
    return _cutter_of(example.module).cut(example, results, why) or (example, results)


class _Cutter:
    """Holds the proof for one graph, and which rows come next. It does not keep the graph alive."""

    def __init__(self, module: GraphModule) -> None:
        self._sizes = _sizes_of(module)
        self._inputs, self._scanned = data_inputs(module), scanned_results(module)
        self._turns = itertools.count()
        self._batch = independent_batch(module.graph)
        nodes: Any = module.graph.output_node().args[0]
        #: For each result that holds rows, the size that has the batch in it.
        self._lengths = {
            i: _torch.expression(value if rows.axis is None else value.shape[rows.axis])
            for i, rows in enumerate(self._batch.results if self._batch else ())
            if rows is not None and (value := value_of(nodes[i])) is not None
        }

    def cut(self, example: Example, results: Results, why: str) -> tuple[Example, Results] | None:
        if (batch := self._batch) is None:
            return None
        known = dict(zip(self._sizes.places, self._sizes.of(example.args), strict=True))
        count, *others = {known[size] for size in batch.sizes}
        if others or count < 2 * batch.fewest or not self._are_plain(batch, results, known):
            return None
        for taken in self._choices(count, min(_STEP, count // batch.fewest)):
            args = _take(example.args, batch.arguments, taken, count, known, are_inputs=True)
            if why != VALUES or self._stay_varied(example.args, args):
                fewer = Example(example.module, args, example.frozen)
                return fewer, _take(results, batch.results, taken, count, known)
        return None

    def _choices(self, count: int, step: int) -> Iterator[range]:
        """Evenly spaced rows. The first turn has the last row, where a kernel's loop ends."""
        back = int(next(self._turns) * _GOLDEN % 1 * step)
        for further in range(step):
            yield range((count - 1 - back - further) % step, count, step)

    def _are_plain(self, batch: Batch, results: Results, known: Mapping[Any, int]) -> bool:
        """Whether the results have all their rows, and no NaN or infinity, which a check that
        passes makes trusted."""
        if not isinstance(results, tuple | list) or len(results) != len(batch.results):
            return False
        lengths = {term: _torch.evaluate(term, known) for term in set(self._lengths.values())}
        for position, term in self._lengths.items():
            rows, result = batch.results[position], results[position]
            assert rows is not None
            if rows.axis is None:
                is_whole = isinstance(result, int) and result == lengths[term]
            else:
                is_whole = isinstance(result, torch.Tensor) and result.dim() > rows.axis
                is_whole = is_whole and result.shape[rows.axis] == lengths[term]
            if not is_whole or _outer(rows, known) is None:
                return False
        scanned = (results[position] for position in self._scanned)
        return all(isinstance(t, torch.Tensor) and math.isfinite(total_of(t)) for t in scanned)

    def _stay_varied(self, whole: Sequence[Any], part: Sequence[Any]) -> bool:
        """Whether each input that varies does so in these rows too, as a mask with padding may."""
        flat = [i for i in self._inputs if part[i].numel() > 1 and _is_flat(part[i])]
        return all(_is_flat(whole[i]) for i in flat)


@once_per_module
def _sizes_of(module: GraphModule) -> ChangingSizes:
    return ChangingSizes(module.graph)


@once_per_module
def _cutter_of(module: GraphModule) -> _Cutter:
    return _Cutter(module)


def _is_flat(tensor: torch.Tensor) -> bool:
    return is_flat(tensor, sample_of(tensor))


def _outer(rows: Rows, known: Mapping[Any, int]) -> int | None:
    return _torch.evaluate(rows.outer, known)


def _take(
    values: Sequence[Any],
    places: Sequence[Rows | None],
    taken: range,
    count: int,
    known: Mapping[Any, int],
    are_inputs: bool = False,
) -> list[Any]:
    """The rows `taken` of each value, out of `count`."""

    def part_of(value: Any, rows: Rows | None) -> Any:
        if rows is None:
            return value
        if rows.axis is None:
            return value // count * len(taken)
        outer = _outer(rows, known) or 1
        inner = value.shape[rows.axis] // (outer * count)
        apart = value.detach().unflatten(rows.axis, (outer, count, inner))
        part = apart[(slice(None),) * (rows.axis + 1) + (slice(taken.start, None, taken.step),)]
        part = part.flatten(rows.axis, rows.axis + 2)
        return laid_out_like(value, part) if are_inputs else part

    return list(map(part_of, values, places))


def laid_out_like(model: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A dense copy of `values` with `model`'s order of axes, on which a graph's views depend.

    An axis that is broadcast in `model` stays so.
    """
    shared = [not stride and n > 1 for stride, n in zip(model.stride(), model.shape, strict=True)]
    own = values[tuple(slice(1 if is_shared else None) for is_shared in shared)]
    order = sorted(range(model.dim()), key=lambda i: (-model.stride()[i], model.shape[i] == 1))
    copy = torch.empty_permuted(own.shape, order, dtype=own.dtype, device=own.device)
    return copy.copy_(own).expand(values.shape)
