"""Finds the layers that can be quantized."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value, in_order

LayerKind = Literal["linear", "convolution", "table"]

_KINDS: dict[str, LayerKind] = {"matmul": "linear", "conv": "convolution", "take": "table"}
#: Rounding the input of a smaller weight costs more than its product.
_LEAST_WEIGHTS = {"linear": 1 << 12, "convolution": 1 << 7, "table": 1 << 16}
#: A shallower product may multiply positions by frequencies, which needs every digit.
_LEAST_DEPTH = 16


@dataclass(frozen=True)
class Layer:
    """The `products` of one input with weights. They share a recipe, and so the rounded input.

    `residuals` add that input to something. They too read it rounded, so that an engine can keep
    all of a convolutional network's tensors in bytes.
    """

    kind: LayerKind
    products: tuple[Value, ...]
    residuals: tuple[Value, ...] = ()

    @property
    def input(self) -> Value:
        return self.products[0].inputs[self.kind == "table"]

    @property
    def readers(self) -> tuple[Value, ...]:
        return (*self.products, *self.residuals)

    @property
    def channel_axis(self) -> int:
        return 1 if self.kind == "convolution" else self.input.rank - 1

    @property
    def channels(self) -> int:
        first: Any = self.products[0]
        shape = first.inputs[1].shape
        return int(shape[1] * first.attrs["groups"] if self.kind == "convolution" else shape[0])

    @property
    def weights(self) -> list[Value]:
        return list(map(weight_of, self.products))


def weight_of(product: Value) -> Value:
    return product.inputs[product.op != "take"]


def layers_of(program: Program) -> dict[str, Layer]:
    """By names that every program of one region gives them, whatever its sizes.

    A layer that an integer or a boolean result depends on is left out.
    """
    results = program.results[:-1] if program.reasons else program.results
    exact = set(in_order(result for result in results if result.kind is not FLOAT))
    users = program.users()
    groups: dict[tuple[LayerKind, Value], list[Value]] = {}
    for value in users:
        if value not in exact and is_product(value):
            shared = value if value.op == "take" else value.inputs[0]
            groups.setdefault((_KINDS[value.op], shared), []).append(value)
    found: dict[str, Layer] = {}
    seen: Counter[str] = Counter()
    for (kind, x), products in groups.items():
        sums = [u for u in users[x] if u is not None and u not in exact and _is_residual(u)]
        name = next(iter(products[0].origins), products[0].op)
        seen[name] += 1
        residuals = tuple(sums) if kind == "convolution" else ()
        found[f"{name} {seen[name]}"] = Layer(kind, tuple(products), residuals)
    return found


def is_product(value: Value) -> bool:
    if value.op not in _KINDS or value.kind is not FLOAT or weight_of(value).op != "constant":
        return False
    weight = weight_of(value).attrs["array"]
    if value.op == "matmul" and (weight.ndim != 2 or len(weight) < _LEAST_DEPTH):
        return False
    if value.op == "take" and (weight.ndim != 2 or value.attrs["axis"] != 0):
        return False
    is_finite = "stored" in weight_of(value).attrs or np.isfinite(weight.sum())
    return bool(weight.size >= _LEAST_WEIGHTS[_KINDS[value.op]] and is_finite)


def _is_residual(value: Value) -> bool:
    a, b = value.inputs[0], value.inputs[-1]
    return value.op == "add" and a.shape == b.shape and "constant" not in (a.op, b.op)
