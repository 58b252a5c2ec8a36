"""The table of rules. An operator with no rule is tried through torch's own definition of it."""

from fxsplit_backend.ir.rules import (  # noqa: F401  Each registers its rules.
    attention,
    experts,
    indexing,
    layers,
    movement,
    ordering,
    pointwise,
    pooling,
    recurrent,
    reductions,
)
from fxsplit_backend.ir.rules.table import RULES

__all__ = ["RULES"]
