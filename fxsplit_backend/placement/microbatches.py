"""Cuts a batch into microbatches and joins their results, where that gives eager's answer."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import op_name, tensors_of, value_of
from fxsplit_backend.placement.alignment import counterparts
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.packing import Call, Shape
from fxsplit_backend.placement.trace import Trace, module_of, name_of

_REMEDY = "so microbatches would change the result: use microbatches=1"

#: These name a dimension only to move it, or to say where a new one goes.
_REARRANGING = frozenset(
    ("squeeze", "unsqueeze", "permute", "transpose", "flatten", "unflatten", "stack", "sym_size")
)


class Batch:
    """The batch is dimension 0 of the first tensor. Every input of that length is cut with it.

    One that does not divide evenly is filled up with copies of its last row.
    """

    def __init__(self, call: Call, count: int) -> None:
        self.count = count
        self._rows = next((shape.sizes[0] for shape in call.shapes if shape.sizes), 1)
        if count > max(1, self._rows):
            raise PlacementError(
                f"a batch of {self._rows} cannot be cut into {count} microbatches; the batch is "
                f"dimension 0 of the first tensor, and the inputs are ({call})"
            )
        self._each = math.ceil(self._rows / count)
        self._is_cut = [count > 1 and shape.sizes[:1] == (self._rows,) for shape in call.shapes]
        shapes = [
            shape._replace(sizes=(self._each, *shape.sizes[1:])) if is_cut else shape
            for shape, is_cut in zip(call.shapes, self._is_cut, strict=True)
        ]
        self.microbatch = dataclasses.replace(call, shapes=tuple(shapes))

    def stacked(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each input with a new dimension 0 that counts microbatches."""
        stacked = []
        for tensor, is_cut in zip(inputs, self._is_cut, strict=True):
            if not is_cut:
                stacked.append(tensor.expand(self.count, *tensor.shape))
                continue
            if missing := self.count * self._each - self._rows:
                tensor = torch.cat([tensor, *[tensor[-1:]] * missing])
            stacked.append(tensor.unflatten(0, (self.count, self._each)))
        return stacked

    def joined(
        self, stacked: Sequence[Tensor], whole: Sequence[Shape], dims: Sequence[int | None]
    ) -> list[Tensor]:
        joined = []
        for tensor, shape, dim in zip(stacked, whole, dims, strict=True):
            if dim is None:
                joined.append(tensor[0])
                continue
            sizes = (*shape.sizes[:dim], self._each, *shape.sizes[dim + 1 :])
            rows = tensor.view(self.count, *sizes).movedim(0, dim).flatten(dim, dim + 1)
            joined.append(rows.narrow(dim, 0, self._rows).contiguous())
        return joined

    def result_dims(self, whole: Trace, micro: Trace) -> list[int | None]:
        """Each result's batch dimension, or None. Raises if the model mixes the batch's rows."""
        if self.count > 1:
            _check_rows_are_independent(whole, micro)
        dims: list[int | None] = []
        for index, pair in enumerate(zip(whole.outputs, micro.outputs, strict=True)):
            full, part = (tuple(value_of(node).shape) for node in pair)
            fitting = [
                dim
                for dim, size in enumerate(full)
                if size == self._rows
                and _squeezed((*full[:dim], self._each, *full[dim + 1 :])) == _squeezed(part)
                and (len(part) != len(full) or part[dim] == self._each)
            ]
            if full != part and not fitting:
                raise PlacementError(
                    f"result {index} is {list(full)} for the batch and {list(part)} for a "
                    f"microbatch. None of its dimensions is the batch, {_REMEDY}"
                )
            dims.append(None if full == part else fitting[0])
        return dims


def _squeezed(sizes: Sequence[int]) -> list[int]:
    return [size for size in sizes if size != 1]


def _check_rows_are_independent(whole: Trace, micro: Trace) -> None:
    """The batch is in those dimensions of a tensor that differ between the two traces."""
    counterpart = counterparts(whole, micro)
    dims = {node: _differing(node, other) for node, other in counterpart.items()}
    rows = {node for node in whole.inputs if any(dims[node])}
    numbers: set[Node] = set()  # Computed from the rows' positions in the batch.
    for node in whole.nodes:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        if name.startswith("new_") or name.endswith("_like"):
            continue
        sources = node.all_input_nodes[:1] if name.endswith("_as") else node.all_input_nodes
        batched = [source for source in sources if source in rows]
        counts = any(source in numbers for source in sources)
        if not batched and (counts or (name == "arange" and any(dims.get(node, ())))):
            numbers.add(node)
        if batched:
            rows.add(node)
        if node not in counterpart:
            continue
        known = [source for source in batched if any(dims.get(source, ()))]
        if _is_pointwise(node) and _constants(node) != _constants(counterpart[node]):
            reason = "uses the size of the batch"
        elif batched and counts and _is_pointwise(node) and value_of(node).is_floating_point():
            reason = "uses the rows' positions in the batch"
        elif known and _mixes(node, name, known, dims):
            reason = "works across the batch"
        else:
            continue
        where = f" in {module_of(node)}" if module_of(node) else ""
        raise PlacementError(f"node {name_of(node)} ({op_name(node)}{where}) {reason}, {_REMEDY}")


def _differing(node: Node, other: Node) -> list[set[int]]:
    """For each tensor of the node. Where `squeeze` took a batch of one away, it was the first."""
    return [
        {dim for dim in range(a.dim()) if _torch.hint(a.shape[dim]) != _torch.hint(b.shape[dim])}
        if a.dim() == b.dim()
        else {0}
        for a, b in zip(tensors_of(node), tensors_of(other), strict=False)
    ]


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.target, _torch.OpOverload) and torch.Tag.pointwise in node.target.tags


def _constants(node: Node) -> str:
    return repr(map_arg((node.args, node.kwargs), lambda _: None))


def _mixes(node: Node, name: str, batched: list[Node], dims: dict[Node, list[set[int]]]) -> bool:
    if not isinstance(node.target, _torch.OpOverload) or not dims[node]:
        return False
    before = max(len(own) for source in batched for own in dims[source])
    # Some operators have further results for their backward pass, empty or of no fixed meaning.
    results = zip(
        dims[node], tensors_of(node)[: 1 if "embedding_bag" in name else None], strict=False
    )
    if any(_torch.hint(tensor.numel()) and not 0 < len(own) <= before for own, tensor in results):
        return True
    names = [argument.name for argument in node.target._schema.arguments]
    given = dict(zip(names, _torch.all_arguments(node.target, node.args, node.kwargs), strict=True))
    source = given["key"] if "attention" in name and given.get("key") in batched else batched[0]
    rank, batch = tensors_of(source)[0].dim(), dims[source][0]
    if "attention" in name:
        return rank - 2 in batch
    if name == "roll" and not given["dims"]:
        return True
    if "batch_norm" in name:
        return bool(given.get("training"))
    if name in _REARRANGING or (name == "slice" and given["end"] == torch.iinfo(torch.int64).max):
        return name == "slice" and bool(given["start"]) and given["dim"] % rank in batch
    along = _torch.tree_leaves([given.get("dim"), given.get("dims")])
    return any(isinstance(dim, int) and dim % max(rank, 1) in batch for dim in along)
