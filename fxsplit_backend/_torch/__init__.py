"""The only importer of torch's private modules, and the only place that knows its versions.

The names here are those that the backend needs. A module of this package that only one feature
needs is imported by that feature.
"""

from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fxsplit_backend._torch.dynamo import (
    boxed,
    compile_context,
    graph_break_after,
    outermost_module,
    running_modules,
    size_assumptions,
    through_aot_autograd,
    weight_positions,
)
from fxsplit_backend._torch.inductor import inductor_compile
from fxsplit_backend._torch.memory import address
from fxsplit_backend._torch.operators import (
    all_arguments,
    decompose,
    fake_mode_of,
    mutates,
    operator_name,
    operator_names,
)
from fxsplit_backend._torch.symbolic import evaluate, expression, hint, is_dense

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "address",
    "all_arguments",
    "boxed",
    "compile_context",
    "decompose",
    "evaluate",
    "expression",
    "fake_mode_of",
    "graph_break_after",
    "hint",
    "inductor_compile",
    "is_dense",
    "mutates",
    "operator_name",
    "operator_names",
    "outermost_module",
    "running_modules",
    "size_assumptions",
    "through_aot_autograd",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "weight_positions",
]
