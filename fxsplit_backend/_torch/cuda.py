"""What the GPU targets need from torch's private parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves


def depends_on_data(value: Any) -> bool:
    """Whether a traced value is, or has as a size, a number that was read from a tensor."""
    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    leaves = [leaf for leaf in tree_leaves(value) if isinstance(leaf, symbolic)]
    return any(free_unbacked_symbols(leaf) for leaf in leaves)


def copy_each(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One kernel for all the copies, where their dtypes and strides allow it."""
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def static_inputs(positions: Sequence[int]) -> dict[str, Any]:
    """Inductor's settings under which its CUDA graphs read these inputs where they are.

    Dynamo tells it which inputs are weights. Untold, it would copy them for each replay.
    """
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class MarkStatic(CustomGraphPass):
        def __call__(self, graph: Graph) -> None:
            metadata = TracingContext.get().fw_metadata
            assert metadata is not None
            metadata.static_input_indices = list(positions)

        def uuid(self) -> str:
            return f"static inputs {list(positions)}"

    return {"joint_custom_pre_pass": MarkStatic()}
