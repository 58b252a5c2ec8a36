"""What a CUDA graph cannot hold. A replay launches the captured kernels, and runs no host code."""

from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.origin import source_function
from fxsplit_backend.graph.values import is_custom, op_name, tensors_of, why_opaque
from fxsplit_backend.options.lists import operators_in
from fxsplit_backend.targets.gpu import data_dependent, off_gpu, tensors_around


def operator_names(argument: str, operators: Any) -> frozenset[str]:
    """Operators are named as in the `exclude_ops` option."""
    try:
        return operators_in(operators)
    except ValueError as error:
        raise ValueError(f"{argument}: {error}") from None


def refusal(
    node: Node, excluded: frozenset[str], capturable: frozenset[str], compiled: bool
) -> str | None:
    if name := _named_in(node, excluded):
        return f"the target's exclude_ops names {name}"
    if reason := next(filter(None, (rule(node) for rule in _RULES)), None):
        return reason
    if is_custom(node) and not _named_in(node, capturable):
        if compiled and op_name(node).startswith(_COMPILED_TO_KERNELS):
            return None
        return why_opaque(node) or (
            "it may wait for the host or run code there, which a replay would skip; if it only "
            "launches kernels, name it in CudaGraphs(capturable_ops=...)"
        )
    return None


_COMPILED_TO_KERNELS = ("higher_order.flex_attention", "higher_order.triton_kernel")


def _named_in(node: Node, names: frozenset[str]) -> str | None:
    """Also by the function that it was traced from: `aten.linear` arrives as `aten.addmm`."""
    name = op_name(node)
    spellings = [name, name.rpartition(".")[0]]
    if function := source_function(node):
        spellings += [f"aten.{function}", f"aten.{function}.default"]
    return next((spelling for spelling in spellings if spelling in names), None)


def _synchronises(node: Node) -> str | None:
    name = op_name(node)
    if (
        torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
        or node.meta.get("unbacked_bindings")
        or not _READ_ON_THE_HOST.isdisjoint((name, name.rpartition(".")[0]))
        or _indexes_by_mask(node)
    ):
        return "it synchronises with the host, to read a data-dependent value or shape"
    return None


#: Their CUDA kernels read a tensor's value or a solver's status, though no tag says so.
_READ_ON_THE_HOST = frozenset(
    f"aten.{name}"
    for name in (
        "_assert_scalar",
        "_ctc_loss",
        "_ctc_loss_backward",
        "_cudnn_ctc_loss",
        "_fused_moving_avg_obs_fq_helper_functional",
        "_linalg_check_errors",
        "_linalg_eigh",
        "_linalg_eigvals",
        "_linalg_svd",
        "cholesky",
        "cholesky_inverse",
        "cholesky_solve",
        "embedding_renorm",
        "histc",
        "index_fill.int_Tensor",
        "linalg_eig",
        "linalg_lstsq",
        "linalg_matrix_exp",
        "linalg_pinv",
        "linspace.Scalar_Tensor",
        "linspace.Tensor_Scalar",
        "linspace.Tensor_Tensor",
        "logspace.Scalar_Tensor",
        "logspace.Tensor_Scalar",
        "logspace.Tensor_Tensor",
        "masked_fill.Tensor",
        "normal.Tensor_Tensor",
        "normal.float_Tensor",
    )
)


def _indexes_by_mask(node: Node) -> bool:
    """Such an assignment has a fixed shape, but calls `nonzero` inside."""
    if not op_name(node).startswith(("aten.index_put", "aten._unsafe_index_put")):
        return False
    indices = [index for index in _torch.tree_leaves(node.args[1]) if isinstance(index, Node)]
    return any(t.dtype in (torch.bool, torch.uint8) for i in indices for t in tensors_of(i))


def _tagged_unsafe(node: Node) -> str | None:
    unsafe = torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ())
    return "its author has tagged it cudagraph_unsafe" if unsafe else None


def _sparse(node: Node) -> str | None:
    sparse = any(tensor.layout != torch.strided for tensor in tensors_around(node))
    return "the size of a sparse tensor's data is known only to the host" if sparse else None


def _reads_storage(node: Node) -> str | None:
    if op_name(node).startswith("aten.as_strided"):
        return "it can read the memory around its input, which the graph's copy of that input lacks"
    return None


_RULES = (_tagged_unsafe, _sparse, _synchronises, data_dependent, off_gpu, _reads_storage)
