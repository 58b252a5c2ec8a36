"""A program of the hunt: its source, its weights, and the calls to make."""

import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

#: What a program's source may use, besides its arguments.
GLOBALS = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "__name__": __name__}


@dataclass(frozen=True)
class Call:
    """`kind` names the inputs' values, as in `values.KINDS`."""

    kind: str
    inputs: tuple[torch.Tensor, ...]

    def __str__(self):
        return f"{self.kind}: {', '.join(map(_describe, self.inputs))}"


@dataclass(frozen=True)
class Program:
    """`source` defines `program(s, *inputs)`, which finds its weights on `s` and returns a tuple.

    In an `exact` program every step is correctly rounded, and the result depends on that.
    """

    source: str
    calls: tuple[Call, ...]
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    title: str = ""
    exact: bool = False
    frozen: bool = True
    through_dynamo: bool = False
    skips_padding: bool = False
    threads: int = 1

    @functools.cached_property
    def function(self):
        names = dict(GLOBALS)
        exec(self.source, names)
        return names["program"]

    def run(self, inputs, weights=None):
        """In eager. `weights` stand in for the program's own, in their order."""
        named = zip(self.weights, weights or self.weights.values(), strict=True)
        return self.function(SimpleNamespace(**dict(named)), *inputs)

    def varying_axes(self, position):
        shapes = [call.inputs[position].shape for call in self.calls]
        return [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]

    def __str__(self):
        route = "torch.compile" if self.through_dynamo else "make_fx"
        weights = "frozen weights" if self.frozen else "weights as inputs"
        lines = [f"# {self.title}; {route}, {weights}, threads: {self.threads}", self.source]
        lines += [f"# s.{name}: {_describe(weight)}" for name, weight in self.weights.items()]
        lines += [f"# call {number}, {call}" for number, call in enumerate(self.calls)]
        return "\n".join(lines)


def _describe(tensor):
    words = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if not tensor.is_contiguous():
        words += f" with strides {tensor.stride()}"
    if tensor.numel():
        words += f" from {tensor.min().item():.6g} to {tensor.max().item():.6g}"
    return words
