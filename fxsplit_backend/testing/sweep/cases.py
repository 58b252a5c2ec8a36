"""What the sweep is made of: an operator or a module at one dtype, and a few of its samples."""

import itertools
import random
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from fxsplit_backend._torch import samples
from fxsplit_backend._torch.samples import Sample
from fxsplit_backend.testing.sweep.idioms import IDIOMS, idiom_samples

DTYPES = ("float32", "int64", "bool")

#: How a sample is compiled. With "frozen", every tensor but the first is a weight.
Mode = Literal["fixed", "symbolic", "frozen", "gradient"]
_ROUND: tuple[Mode, ...] = ("fixed", "frozen", "symbolic")


class Case(NamedTuple):
    source: str
    name: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.name} at {self.dtype}"


def all_cases() -> list[Case]:
    return [
        *(Case("idioms", name, d) for name, (_, dtypes) in IDIOMS.items() for d in dtypes),
        *(Case("op_db", n, d) for d in DTYPES for n in samples.operator_names(getattr(torch, d))),
        *(Case("module_db", name, "float32") for name in samples.module_names()),
    ]


def samples_of(case: Case, count: int, seed: int) -> Iterator[tuple[Sample, Mode]]:
    """Up to `count`, as unlike as can be, and at least one with fixed and with symbolic shapes."""
    torch.manual_seed(seed)
    shuffle = random.Random(f"{seed} {case}").shuffle
    if case.source == "module_db":
        builders = samples.module_samples(case.name)
        shuffle(builders)
        found = [build() for build in builders[:count]]
    else:
        source = samples.operator_samples if case.source == "op_db" else idiom_samples
        found = source(case.name, getattr(torch, case.dtype))
        shuffle(found)
    found = _unlike_first(found)[:count]
    if not found:
        return
    # Symbolic shapes mean most to the sample with the most axes.
    richest = max(found, key=_axes)
    others = [sample for sample in found if sample is not richest] or [richest]
    yield from zip(others[:2], _ROUND, strict=False)
    yield richest, "symbolic"
    yield from zip(others[2:], itertools.cycle(_ROUND))
    if case.dtype == "float32" and case.source == "idioms":
        yield richest, "gradient"


def _axes(sample: Sample) -> int:
    return sum(size > 1 for tensor in sample.tensors if tensor.numel() for size in tensor.shape)


def _unlike_first(found: list[Sample]) -> list[Sample]:
    """Samples are alike if they differ in positive numbers alone. Empty tensors come last."""
    seen: dict[str, int] = {}

    def rank(sample: Sample) -> tuple[int, bool]:
        kind = re.sub(r"[1-9][\d.]*|0\.\d+", "n", sample.description)
        seen[kind] = seen.get(kind, 0) + 1
        empty = any(tensor.numel() == 0 for tensor in sample.tensors)
        return seen[kind] + empty, empty

    return sorted(found, key=rank)
