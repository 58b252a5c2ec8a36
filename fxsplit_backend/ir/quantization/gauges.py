"""Has a quantized engine measure, on every call, how well the inputs of some layers suit them.

A gauge takes each channel's two extremes. It sums the squares of how far they lie outside the range
that the layer was made for, and of how far they lie from the mean. Each sum is weighted twice: as
the layer's weights see the channels, and as its rounding does.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.quantization.layers import Layer
from fxsplit_backend.ir.value import FLOAT, Value, constant, credit, elementwise

#: Those on hidden layers take at most this share of the layers' estimated time, but there is one.
_SHARE = 0.005
#: In multiply-adds for each row: reading one of its elements, and starting a gauge's kernels.
_ELEMENT, _START = {"linear": 32, "convolution": 100}, 24_000
#: Of a hidden linear layer's input, so many evenly spaced rows of each sequence are read.
_ROWS = 16
_MOST_GAUGES = 8
#: Its multiples spread evenly over [0, 1), however many are taken.
_GOLDEN = (5**0.5 - 1) / 2
#: Clipping so much of the signal's square is lost in the rounding.
_SLIGHT = 128.0**-2
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Gauge:
    """For `x`, a layer's input in some form. The arrays have a number for each channel.

    The layer is made for values from `low` to `high`, and it `clips` others or rounds more coarsely
    for them. It multiplies them by `factor` first. `energy` is that of a channel's weights.
    """

    x: Value
    axis: int
    clips: bool
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    factor: np.ndarray
    energy: np.ndarray


def watched(program: Program, layers: Mapping[str, Layer]) -> dict[str, bool]:
    """Picks from quantized layers, in running order, by nothing that a call's sizes change.

    Those that first meet an input are always taken, and are marked True. Hidden ones follow, spread
    over the depth.
    """
    if not (names := [name for name, layer in layers.items() if layer.kind != "table"]):
        return {}
    taken = dict.fromkeys([names[0], *_first_readers(program, layers, names)][:_MOST_GAUGES], True)
    costs = dict(zip(names, _costs([layers[name] for name in names]), strict=True))
    hidden = [name for name in names if name not in taken]
    spread = [hidden[int(k * _GOLDEN % 1 * len(hidden))] for k in range(1, len(hidden))]
    left = max(_SHARE, min(map(costs.__getitem__, hidden), default=0))
    for name in dict.fromkeys(spread + hidden):
        if costs[name] <= left and len(taken) <= _MOST_GAUGES:
            taken[name], left = False, left - costs[name]
    return taken


def some_rows(x: Value) -> Value:
    count = x.shape[-2]
    if isinstance(count, int) and count <= _ROWS:
        return x
    # The middles of equal parts, since a text's first token is unlike the others.
    places = constant(np.arange(1, 2 * _ROWS, 2)) * count // (2 * _ROWS)
    return shapes.take(x, places, x.rank - 2)


def _first_readers(program: Program, layers: Mapping[str, Layer], names: list[str]) -> list[str]:
    ports = dict(program.inputs())
    sources: dict[Value, frozenset[Value]] = {}
    for value in program.values():
        is_data = value in ports and value.kind is FLOAT and not ports[value].is_cache
        given = (sources[x] for x in value.inputs if value.op != "dim")
        sources[value] = frozenset([value] * is_data).union(*given)
    first = {source: name for name in reversed(names) for source in sources[layers[name].input]}
    return [name for name in names if name in first.values()]


def _costs(layers: Sequence[Layer]) -> list[float]:
    """Of a gauge on each, as a share of all their time.

    Linear layers are taken to have equally many rows, and convolutions equally much work.
    """
    sizes = [sum(weight.attrs["array"].size for weight in layer.weights) for layer in layers]
    pairs = list(zip(layers, sizes, strict=True))
    usual = statistics.fmean([size for layer, size in pairs if layer.kind != "linear"] or [0])
    works = [size if layer.kind == "linear" else usual for layer, size in pairs]
    return [
        (_ELEMENT[layer.kind] * layer.channels * work / size + _START) / sum(works)
        for (layer, size), work in zip(pairs, works, strict=True)
    ]


def place_gauges(program: Program, gauges: Mapping[str, Gauge]) -> None:
    """Gives the program one further result, which `readings_of` understands."""
    if not gauges:
        return
    extremes, floors, ceilings, columns = [], [], [], []
    for number, gauge in enumerate(gauges.values()):
        others = [axis for axis in range(gauge.x.rank) if axis != gauge.axis]
        for op in ("amax", "amin"):
            extremes.append(shapes.reduce(op, gauge.x, others))
            floors.append([gauge.low, gauge.mean])
            ceilings.append([gauge.high, gauge.mean])
            columns.append(np.zeros((len(gauge.mean), len(gauges), 2)))
            columns[-1][:, number] = _weightings(gauge)
    ends = shapes.unsqueeze(shapes.concat(extremes, 0), 0)
    inside = elementwise("maximum", ends, constant(np.concatenate(floors, 1)))
    beyond = ends - elementwise("minimum", inside, constant(np.concatenate(ceilings, 1)))
    weights = constant(np.concatenate(columns).reshape(-1, 2 * len(gauges)))
    sums = Value("matmul", [beyond * beyond, weights], FLOAT, [2, 2 * len(gauges)])
    credit(sums, next(iter(gauges.values())).x.origins)
    program.add_gauges(sums, [(name, gauge.clips) for name, gauge in gauges.items()])


def _weightings(gauge: Gauge) -> np.ndarray:
    """In the second, the widest channel's half range counts as 1."""
    widest = (gauge.factor * (gauge.high - gauge.low) / 2).max() or 1.0
    by_weights = gauge.energy / max(gauge.energy.sum(), _TINY)
    return np.stack([by_weights, (gauge.factor / widest) ** 2], 1)


def readings_of(
    gauges: Sequence[tuple[str, bool]], sums: Sequence[Sequence[float]]
) -> Iterator[tuple[tuple[str, str], float]]:
    """Each is a square. While they stay as they were, so does the layer's relative error."""
    outside, spread = sums
    for number, (name, clips) in enumerate(gauges):
        signal = spread[2 * number] + _TINY
        yield (name, "signal"), signal
        yield (name, "balance"), spread[2 * number + 1] / signal
        if clips:
            yield (name, "clipping"), _SLIGHT + outside[2 * number] / signal
        else:
            yield (name, "outliers"), 1 + outside[2 * number + 1]
