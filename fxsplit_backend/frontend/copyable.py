"""Finds the arguments of a trace that a dense copy can stand in for, whatever their strides were.

Strides show in the views of an argument, and elementwise operators hand the order of the axes on to
their results. Neither matters unless such a tensor is written, leaves the graph, or meets an
operator that goes by memory.
"""

import contextlib
import enum
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.uses import Uses, is_written, judging_uses, may_share_memory

#: An argument's position, or its keyword.
Place = int | str


class Copy(enum.IntEnum):
    """How much a copy changes. A trace that allows one kind allows those before it."""

    NONE = 0
    #: It closes the gaps of a slice.
    IN_ORDER = 1
    #: It also puts the axes in order, or spreads those that were expanded.
    REORDERED = 2


_READS_MEMORY = re.compile(
    r"stride|storage|data_ptr|is_contiguous|dim_order|_base|_version|is_view|is_set_to|is_alias"
    r"|is_shared|is_pinned|resize|^(set|detach|requires_grad)_$"
).search
#: These draw their numbers in the order of memory.
_DRAWS = re.compile("rand|dropout|bernoulli|normal_?$|poisson|rrelu|gumbel|_sample_|_gamma").search
#: Whether these copy depends on strides.
_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "einsum"}
#: The results of these are contiguous, whatever they are given.
_DENSE = frozenset(
    """linear matmul mm bmm addmm baddbmm embedding conv1d layer_norm softmax log_softmax gather
    index_select cumsum sum mean amax amin argmax any all repeat new_zeros new_ones new_full
    new_empty""".split()  # noqa: SIM905
)
#: So are theirs, unless they can be channels-last.
_JOINS = {"cat", "concat", "stack"}
_IS_TORCHS = re.compile(
    r"_?operator|builtins|torch(\.(_C.*|functional|nn\.functional|_ops\.aten))?"
).fullmatch


def finding_copyable(arguments: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Has the trace of a frame with these locals keep the `Copy` that each `Place` allows."""
    args, kwargs = arguments.get("args"), arguments.get("kwargs")
    if type(args) is not tuple or type(kwargs) is not dict:
        return contextlib.nullcontext()
    paths: dict[Place, str] = {index: f"L['args'][{index}]" for index in range(len(args))}
    paths |= {name: f"L['kwargs'][{name!r}]" for name in kwargs}

    def judge(graph: Graph, uses: Uses) -> dict[Place, int]:
        inputs = (t for n in graph.find_nodes(op="placeholder") for t in _tensors_of(n))
        if any(map(is_written, inputs)):  # That input may share an argument's memory.
            return {}
        return {place: int(_allowed(path, graph, uses)) for place, path in paths.items()}

    return judging_uses(_READS_MEMORY, judge)


def _allowed(path: str, graph: Graph, uses: Uses) -> Copy:
    is_kept = re.compile(re.escape(path) + r"(?!\.(size|shape|ndim|dtype|device)\b)").search
    if any(is_kept(kept) or kept == path.rpartition("[")[0] for kept in uses.kept):
        return Copy.NONE
    views = {node for node, source in uses.inputs.items() if source == path}
    # The tensors whose strides follow the argument's, each with the copy that keeps their order.
    keeping = dict.fromkeys(views, Copy.IN_ORDER)
    exposed: list[Node] = []
    for node in graph.nodes if views else ():
        if not (given := [each for each in node.all_input_nodes if each in keeping]):
            continue
        if _READS_MEMORY(name := _name_of(node)):
            return Copy.NONE
        shared = [each for each in given if _shares_memory(node, each)]
        if not _is_torchs(node) or (_DRAWS(name) and not shared):
            exposed += given
        if not (tensors := _tensors_of(node)) or (_is_dense(name, tensors[0]) and not shared):
            continue
        keeping[node] = min(keeping[each] for each in given)
        if name in _MAY_COPY and not all(map(_is_contiguous, views.intersection(given))):
            keeping[node] = Copy.NONE
        if views.intersection(shared):
            views.add(node)
    if not uses.asked.isdisjoint(keeping):
        return Copy.NONE
    exposed += [node for node in keeping if any(map(is_written, _tensors_of(node)))]
    return min((Copy.NONE if n in views else keeping[n] for n in exposed), default=Copy.REORDERED)


def _name_of(node: Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _is_torchs(node: Node) -> bool:
    """The graph's output is not, nor a custom operator, which may do anything."""
    module = str(getattr(node.target, "__module__", None))
    return node.op == "call_method" or (node.op == "call_function" and bool(_IS_TORCHS(module)))


def _is_dense(name: str, result: torch.Tensor) -> bool:
    return name in _DENSE or (name in _JOINS and result.dim() not in (4, 5))


def _tensors_of(node: Node) -> list[torch.Tensor]:
    leaves = _torch.tree_leaves(node.meta.get("example_value"))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _shares_memory(node: Node, other: Node) -> bool:
    return any(may_share_memory(a, b) for a in _tensors_of(node) for b in _tensors_of(other))


def _is_contiguous(node: Node) -> bool:
    """Asking the fake tensor itself would add guards."""
    for tensor in _tensors_of(node):
        sizes, steps = (list(map(_torch.hint, each)) for each in (tensor.shape, tensor.stride()))
        if not torch.empty_strided(sizes, steps, device="meta").is_contiguous():
            return False
    return True
