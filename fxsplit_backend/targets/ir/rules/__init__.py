"""The table of rules. An operator with no rule is tried through torch's own definition of it."""

from fxsplit_backend.targets.ir.rules import indexing, layers, movement, pointwise, reductions
from fxsplit_backend.targets.ir.rules.table import RULES

__all__ = ["RULES", "indexing", "layers", "movement", "pointwise", "reductions"]
