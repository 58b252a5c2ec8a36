"""Gives a shape that a piece meets often an engine of its own, if that measures as faster."""

import dataclasses
import statistics
import time

from fxsplit_backend.errors import Declined
from fxsplit_backend.runtime.quantizer import Quantizer
from fxsplit_backend.targets.build import Engine, Example, Fault, build
from fxsplit_backend.verify.check import try_out

#: It costs memory, so it has to take less than this share of the general engine's time.
_WORTHWHILE = 0.98
_LEAST_ROUNDS, _SECONDS = 5, 0.5


def faster_engine(
    general: Engine, example: Example, sizes: tuple[int, ...], quantizer: Quantizer | None
) -> Engine | None:
    spec = dataclasses.replace(general.spec, sizes=sizes)
    fixed = build(example.region(), spec)
    if isinstance(fixed, Fault):
        return None
    if quantizer is not None and spec.mix is not None:
        got = fixed.run(example.inputs)
        if (
            isinstance(got, Declined | Fault)
            or quantizer.error_of(example, got) > quantizer.tolerance
        ):
            return None
    elif try_out(fixed, example) is not None:
        return None
    inputs, ratios, deadline = example.inputs, list[float](), time.perf_counter() + _SECONDS

    def seconds(engine: Engine) -> float:
        engine.run(inputs)  # The other's weights are in the CPU's caches.
        start = time.perf_counter()
        engine.run(inputs)
        return time.perf_counter() - start

    while len(ratios) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        ratios.append(seconds(fixed) / seconds(general))
    return fixed if statistics.median(ratios) < _WORTHWHILE else None
