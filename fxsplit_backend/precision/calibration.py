"""What a piece has learnt about its layers' integer precisions, and its form in the cache."""

import dataclasses
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fxsplit_backend.files.cache import Cache
from fxsplit_backend.ir.quantization.recipes import Mix, Ranges, Recipe
from fxsplit_backend.ir.quantization.survey import Option

_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Calibration:
    """By layers' names. It has no call's values, only each channel's range over `calls` of them.

    `chosen` are the options that kept `tolerance`.
    """

    precision: str
    tolerance: float
    calls: int
    ranges: Mapping[str, Ranges]
    options: Mapping[str, list[Option]]
    chosen: Mapping[str, Option]

    @property
    def mix(self) -> Mix:
        return Mix({name: option.recipe for name, option in self.chosen.items()}, self.ranges)


def option_from(fields: Mapping[str, Any]) -> Option:
    return Option(**{**fields, "recipe": Recipe(**fields["recipe"])})


def store(cache: Cache, key: str, calibration: Calibration) -> None:
    """As NumPy's .npz: each layer's ranges, and the rest as JSON."""
    facts = dataclasses.asdict(dataclasses.replace(calibration, ranges={}))
    arrays = {name: np.stack(dataclasses.astuple(r)) for name, r in calibration.ranges.items()}
    arrays["facts"] = np.array(json.dumps({"format": _FORMAT, **facts}))

    def write(path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    cache.put(key, write)


def load(cache: Cache, key: str) -> Calibration | None:
    if (stored := cache.get(key)) is None:
        return None
    arrays = dict(np.load(io.BytesIO(stored.tobytes())))
    facts = json.loads(str(arrays.pop("facts")))
    if facts.pop("format") != _FORMAT:
        return None
    facts["ranges"] = {name: Ranges(*rows) for name, rows in arrays.items()}
    facts["options"] = {name: list(map(option_from, o)) for name, o in facts["options"].items()}
    facts["chosen"] = {name: option_from(fields) for name, fields in facts["chosen"].items()}
    return Calibration(**facts)
