"""Reads a workload off a traced graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils.flop_counter import FlopCounterMode

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import op_name, tensors_of, value_of
from fxsplit_backend.graph.work import result_bytes
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.trace import Trace, has_fixed_shape, module_of, name_of
from fxsplit_backend.placement.workload import OUTSIDE, Op, Value, Workload

_LOOKUPS = ("aten.embedding", "aten._embedding_bag")


def runs_of(traced: Trace) -> list[list[Node]]:
    """The nodes of each operation. Only a tensor of fixed shape may pass from one to another."""
    position = {node: index for index, node in enumerate(traced.nodes)}
    last_of_name = {name_of(node): index for node, index in position.items()}
    runs: list[list[Node]] = []
    end = -1
    for node, index in position.items():
        if index > end:
            runs.append([])
        runs[-1].append(node)
        end = max(end, last_of_name[name_of(node)])
        if not has_fixed_shape(node):
            end = max([end, *(position.get(user, end) for user in node.users)])
    return runs


def survey(traced: Trace, *, reuse_buffers: bool = True) -> Workload:
    runs = runs_of(traced)
    if not runs:
        raise PlacementError("the model computes nothing, so there is nothing to place")
    op_of = {node: index for index, run in enumerate(runs) for node in run}
    outputs = set(traced.outputs)
    shared = [
        node
        for node, index in op_of.items()
        if node in outputs or any(op_of.get(user, index) != index for user in node.users)
    ]
    number = {node: index for index, node in enumerate([*traced.inputs, *shared])}
    values = [Value(op_of.get(n, OUTSIDE), result_bytes(n), n in outputs) for n in number]
    buffers = _buffers(traced, reuse_buffers)
    counted: dict[str, int] = {}

    ops = []
    for index, run in enumerate(runs):
        sources = dict.fromkeys(source for node in run for source in node.all_input_nodes)
        working = [node for node in run if buffers[node]]
        flops = {node: _flops(node, counted) for node in working}
        main = max(working, key=flops.__getitem__, default=run[0])
        op = Op(
            names=tuple(dict.fromkeys(map(name_of, run))),
            kind=op_name(main),
            module=module_of(main),
            reads=tuple(number[n] for n in sources if n in number and op_of.get(n) != index),
            weights={traced.weights[n]: result_bytes(n) for n in sources if n in traced.weights},
            buffers={key: size for node in run for key, size in buffers[node].items()},
            flops=sum(flops.values()),
            traffic_bytes=sum(map(_traffic, working)),
            is_lookup=any(op_name(node).startswith(_LOOKUPS) for node in run),
        )
        ops.append(op)
    return Workload(tuple(ops), tuple(values))


def _storages(nodes: Sequence[Node]) -> Iterator[tuple[Any, torch.Tensor]]:
    for node in nodes:
        for tensor in tensors_of(node):
            yield (tensor.untyped_storage() if tensor.layout == torch.strided else tensor), tensor


def _buffers(traced: Trace, reuse: bool) -> dict[Node, dict[int, int]]:
    """Where each node's results go, as a caching allocator would have it. A view needs nowhere."""
    last_read = {s: n for n in traced.nodes for s, _ in _storages([n, *n.all_input_nodes])}
    for storage, _ in _storages(traced.outputs):
        last_read.pop(storage, None)
    known = {storage for storage, _ in _storages([*traced.inputs, *traced.weights])}
    free: defaultdict[int, list[int]] = defaultdict(list)
    freed_by: defaultdict[Node | None, list[tuple[int, int]]] = defaultdict(list)
    buffers: dict[Node, dict[int, int]] = {}
    for node in traced.nodes:
        buffers[node] = {}
        for storage, tensor in _storages([node]):
            if storage not in known:
                known.add(storage)
                size = _torch.hint(tensor.numel()) * tensor.element_size()
                buffer = free[size].pop() if reuse and free[size] else len(known)
                buffers[node][buffer] = size
                freed_by[last_read.get(storage)].append((buffer, size))
        for buffer, size in freed_by.pop(node, ()):
            free[size].append(buffer)
    return buffers


def _traffic(node: Node) -> int:
    """Bytes read and written. A lookup reads only the rows that it is asked for."""
    sources = node.all_input_nodes
    if not op_name(node).startswith(_LOOKUPS):
        return result_bytes(node) + sum(map(result_bytes, sources))
    table, indices = (value_of(source) for source in sources[:2])
    rows = _torch.hint(indices.numel()) * table.shape[-1] * table.element_size()
    return rows + result_bytes(node) + sum(map(result_bytes, sources[1:]))


def _flops(node: Node, counted: dict[str, int]) -> int:
    """torch's count where it has one, else one for each result. Layers repeat, hence `counted`."""
    elements = sum(_torch.hint(tensor.numel()) for tensor in tensors_of(node))
    target = node.target
    if not isinstance(target, _torch.OpOverload) or torch.Tag.pointwise in target.tags:
        return elements
    key = repr((target, map_arg((node.args, node.kwargs), lambda n: repr(value_of(n)))))
    if key not in counted:
        args, kwargs = map_arg((node.args, node.kwargs), _on_meta)
        try:
            with FlopCounterMode(display=False) as counter:
                target(*args, **{**kwargs, **({"device": "meta"} if "device" in kwargs else {})})
            counted[key] = counter.get_total_flops()
        except (RuntimeError, TypeError):  # The operator needs data.
            counted[key] = 0
    return counted[key] or elements


def _on_meta(node: Node) -> Any:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        sizes = [_torch.hint(size) for size in value.shape]
        return torch.empty(sizes, dtype=value.dtype, device="meta")
    return _torch.hint(value) if isinstance(value, torch.SymInt) else value
