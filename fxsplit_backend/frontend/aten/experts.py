"""Makes the sort of a mixture of experts stable, where its order among equals cannot show.

PyTorch leaves that order open, so no engine can follow it. But a model that sorts its tokens by
expert, treats each row by itself and puts the rows back gives the same results for any order.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.graph.sizes import reads_shape
from fxsplit_backend.graph.values import GROUPED_PRODUCTS, is_tensor, tensors_of, value_of

aten = torch.ops.aten
#: By the position of the argument that names their axis.
_ALONG_AN_AXIS = {
    **dict.fromkeys((aten.slice.Tensor, aten.select.int, aten.unsqueeze.default), 1),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), 2),
}
#: Pointwise, although torch does not say so.
_UNTAGGED = aten._to_copy.default, aten.floor_divide.default


def stabilise_sorts(module: GraphModule) -> None:
    sorts = module.graph.find_nodes(op="call_function", target=aten.sort.default)
    for sort in (found := list(filter(_is_undone, sorts))):
        sort.target, sort.kwargs = aten.sort.stable, {"stable": True}
    if found:
        module.recompile()


def _is_undone(sort: Node) -> bool:
    keys = value_of(sort.all_input_nodes[0])
    if sort.args[1:] or sort.kwargs or keys.dim() != 1 or keys.dtype is not torch.int64:
        return False
    #: The values of which row `i` depends on the `i`th sorted element alone.
    rows, pending, users = {sort}, [sort], set[Node]()
    while pending:
        for user in pending.pop().users.keys() - users:
            users.add(user)
            if not _forgets_the_order(user, sort):
                rows.add(user)
                pending.append(user)
    return all(_goes_by_rows(n, rows, sort) if n in rows else _reads(n, rows) for n in users)


def _is_result(node: Any, sort: Node, index: int) -> bool:
    return getattr(node, "target", None) is operator.getitem and node.args == (sort, index)


def _forgets_the_order(node: Node, sort: Node) -> bool:
    if node.target is aten.index_copy.default:
        return node.args[1] == 0 and _is_result(node.args[2], sort, 1)
    return reads_shape(node) or node.target in (aten.histc.default, aten.empty_like.default)


def _reads(node: Node, rows: set[Node]) -> bool:
    """Rows that are put back must be the sorted ones, and go into others."""
    is_copy = node.target is aten.index_copy.default
    return not is_copy or (node.args[3] in rows and node.args[0] not in rows)


def _goes_by_rows(node: Node, rows: set[Node], sort: Node) -> bool:
    args: Any = node.args
    if node.target is operator.getitem:
        return True
    if node.target is aten.index.Tensor:
        kinds = [index and value_of(index).dtype for index in args[1]]
        return args[0] not in rows and kinds == [torch.int64]
    if str(node.target) in GROUPED_PRODUCTS:
        is_plain = [n for n in node.all_input_nodes if n in rows] == [args[0]]
        return is_plain and value_of(args[1]).dim() == 3 and _ends_groups(node, sort)
    if node.target in _ALONG_AN_AXIS:
        axis = args[at] if len(args) > (at := _ALONG_AN_AXIS[node.target]) else 0
        return bool(axis % (value_of(args[0]).dim() + (node.target is aten.unsqueeze.default)))
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) and node.target not in _UNTAGGED:
        return False
    rank, operands = tensors_of(node)[0].dim(), filter(is_tensor, node.all_input_nodes)
    return all((value_of(each).dim() == rank) == (each in rows) for each in operands)


def _ends_groups(product: Node, sort: Node) -> bool:
    """Whether its groups end where the sorted keys change, so that equals share a group."""
    ends: Any = product.all_input_nodes[2:3]
    if not ends or ends[0].target is not aten.cumsum.default:
        return False
    counts = ends[0].args[0]
    if counts.target is not aten.histc.default:
        return False
    keys = counts.args[0]
    return _is_result(keys.args[0] if keys.target is aten._to_copy.default else keys, sort, 0)
