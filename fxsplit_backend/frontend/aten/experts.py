"""Makes the sort of a mixture of experts stable, where its order among equals cannot show.

PyTorch leaves that order open, so no engine can follow it. But a model that sorts its tokens by
expert, treats each row by itself and puts the rows back gives the same results for any order.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxsplit_backend.graph.sizes import reads_shape
from fxsplit_backend.graph.values import (
    GROUPED_PRODUCTS,
    arguments_by_name,
    is_tensor,
    tensors_of,
    value_of,
)

aten = torch.ops.aten
_SORTS = aten.sort.default, aten.sort.stable
_ALONG_AXES = (
    *(aten.slice.Tensor, aten.select.int, aten.unsqueeze.default, aten.split.Tensor),
    *(aten.split_with_sizes.default, aten.sum.dim_IntList, aten.mean.dim),
)
RESHAPES = aten.view.default, aten._unsafe_view.default
#: Pointwise, although torch does not say so.
_UNTAGGED = aten._to_copy.default, aten.floor_divide.default
BLANKS = aten.empty_like.default, aten.zeros_like.default
#: Their results are the same for any order of the rows.
BLIND = aten.histc.default, *BLANKS
PUTS = aten.index_copy.default, aten.index_put.default


def stabilise_sorts(module: GraphModule) -> None:
    sorts = [node for node in module.graph.nodes if is_plain_sort(node)]
    undone = [
        sort for sort in sorts if not sort.kwargs.get("stable") and rows_put_back(sort) is not None
    ]
    inversions = [node for node in sorts for sort in undone if is_result(node.args[0], sort, 1)]
    for sort in (*undone, *inversions):
        sort.target, sort.args, sort.kwargs = aten.sort.stable, sort.args[:1], {"stable": True}
    if undone:
        module.recompile()


def named(node: Node) -> dict[str, Any]:
    return arguments_by_name(node.target, node.args, node.kwargs)


def is_plain_sort(node: Node) -> bool:
    """Whether it puts a list of integers in rising order."""
    if node.target not in _SORTS or named(node)["descending"]:
        return False
    keys = value_of(node.all_input_nodes[0])
    return bool(keys.dim() == 1 and keys.dtype is torch.int64)


def rows_put_back(sort: Node) -> list[Node] | None:
    """The nodes that undo a sort, or None if its order among equals may show."""
    #: The values of which row `i` depends on the `i`th sorted element alone.
    rows, pending, users = {sort}, [sort], set[Node]()
    while pending:
        for user in pending.pop().users.keys() - users:
            users.add(user)
            if not _ends_the_rows(user, sort):
                rows.add(user)
                pending.append(user)
    checks = ((_goes_by_rows if user in rows else _forgets_the_order, user) for user in users)
    if not all(check(user, rows, sort) for check, user in checks):
        return None
    return [n for n in users - rows if row_index(n) is not None and not _is_inverse(n, sort)]


def is_result(node: Any, sort: Node, index: int) -> bool:
    return getattr(node, "target", None) is operator.getitem and node.args == (sort, index)


def row_index(node: Node) -> Node | None:
    """The tensor by which it reads or writes whole rows of its first argument."""
    args: Any = node.args
    if node.target in (aten.index_copy.default, aten.index_select.default):
        return args[2] if args[1] == 0 else None
    if node.target in (aten.index_put.default, aten.index.Tensor) and len(args[1]) == 1:
        return args[1][0] if value_of(args[1][0]).dtype is torch.int64 else None
    return None


def _written(put: Node) -> Any:
    return put.args[3 if put.target is aten.index_copy.default else 2]


def _is_inverse(node: Any, sort: Node) -> bool:
    """Whether it gives each element's place in the sorted list."""
    if getattr(node, "target", None) is operator.getitem and is_plain_sort(node.args[0]):
        return node.args[1] == 1 and is_result(node.args[0].args[0], sort, 1)
    if getattr(node, "target", None) not in PUTS or not is_result(row_index(node), sort, 1):
        return False
    places, order = _written(node), tensors_of(sort)[1]
    is_whole = all(have_equal(value_of(each).shape, order.shape) for each in (node, places))
    return places.target is aten.arange.default and is_whole and not named(node).get("accumulate")


def have_equal(sizes: Any, others: Any) -> bool:
    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def _ends_the_rows(node: Node, sort: Node) -> bool:
    if node.target in PUTS:
        return is_result(row_index(node), sort, 1)
    if is_plain_sort(node):
        return is_result(node.args[0], sort, 1)
    return reads_shape(node) or node.target in BLIND or _is_inverse(row_index(node), sort)


def _forgets_the_order(node: Node, rows: set[Node], sort: Node) -> bool:
    """Rows that are put back must be the sorted ones, and an inverse must do nothing else."""
    if is_plain_sort(node):
        return all(_only_puts_back(user, rows) for user in node.users if user.args[1] == 1)
    if _is_inverse(node, sort):
        return _only_puts_back(node, rows)
    if node.target in PUTS:
        has_all_axes = value_of(_written(node)).dim() == value_of(node).dim()
        return has_all_axes and _written(node) in rows and node.args[0] not in rows
    return True


def _only_puts_back(inverse: Node, rows: set[Node]) -> bool:
    return all(
        user.target not in PUTS and row_index(user) is inverse and user.args[0] in rows
        for user in inverse.users
        if not reads_shape(user)
    )


def _goes_by_rows(node: Node, rows: set[Node], sort: Node) -> bool:
    args: Any = node.args
    if node.target is operator.getitem:
        return True
    if node.target in (aten.index.Tensor, aten.index_select.default):
        return args[0] not in rows and row_index(node) is not None
    if str(node.target) in GROUPED_PRODUCTS:
        is_plain = [n for n in node.all_input_nodes if n in rows] == [args[0]]
        return is_plain and value_of(args[1]).dim() == 3 and _ends_groups(node, sort)
    if node.target in _ALONG_AXES:
        axes = named(node)["dim"]
        rank = value_of(args[0]).dim() + (node.target is aten.unsqueeze.default)
        return all(axis % rank for axis in ([axes] if isinstance(axes, int) else axes or [0]))
    if node.target in RESHAPES:
        return have_equal(value_of(node).shape[:1], value_of(args[0]).shape[:1])
    if not is_pointwise(node):
        return False
    rank = tensors_of(node)[0].dim()
    return all(
        value_of(each).dim() == rank if each in rows else _is_the_same_for_all_rows(each, rank)
        for each in filter(is_tensor, node.all_input_nodes)
    )


def is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_tagged or node.target in _UNTAGGED


def _is_the_same_for_all_rows(operand: Node, rank: int) -> bool:
    shape = value_of(operand).shape
    return len(shape) < rank or have_equal(shape[:1], [1])


def _ends_groups(product: Node, sort: Node) -> bool:
    """Whether its groups end where the sorted keys change, so that equals share a group.

    That takes keys which are not negative, as the numbers of experts are: `histc` would leave
    those out, and rows would go to the wrong experts in eager too.
    """
    ends: Any = product.all_input_nodes[2:3]
    if not ends or ends[0].target is not aten.cumsum.default:
        return False
    counts = ends[0].args[0]
    if counts.target is not aten.histc.default or named(counts)["min"] != 0:
        return False
    keys = counts.args[0]
    if keys.target is aten._to_copy.default and value_of(keys).dtype.itemsize >= 4:
        keys = keys.args[0]
    return is_result(keys, sort, 0) or keys is sort.args[0]
