"""Learns what the planner must know about a plain FX graph, by watching it run.

A traced call such as `nn.ReLU(inplace=True)` or `x += y` does not say what it writes, and a view
does not say whose memory it shows. The ATen operators behind them do.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils.weak import WeakIdKeyDictionary

from fxsplit_backend import _torch
from fxsplit_backend._torch import fx
from fxsplit_backend._torch.random import draws
from fxsplit_backend.graph.values import OPERATORS, arguments_by_name, is_call, is_opaque
from fxsplit_backend.graph.work import FLOPS, operator_flops
from fxsplit_backend.plan.order import EFFECTS, WORLD, Effects
from fxsplit_backend.split.dry_run import Copier, DryRun, without_side_effects

Meta = dict[str, Any]

#: The memory of all inputs, which may alias each other in a later call.
_INPUTS = "inputs"
#: All that `reshape`, `contiguous` and `to` do when they copy. For other inputs they give a view.
_COPIES = {"aten.clone.default", "aten._to_copy.default", "aten._unsafe_view.default"}
_TRANSPARENT_MODULES = ("torch", "_operator", "builtins", "math")


def observe(module: GraphModule, values: Sequence[Any]) -> dict[Node, Meta]:
    """New `meta` entries for each node, from a run on copies of the placeholders' `values`."""
    with without_side_effects():
        observer = _Observer(module, Copier())
        observer.perform([observer.copier(value) for value in values])
    return observer.metas


@dataclass
class _Seen:
    """What the operators behind one node did. `written` has each tensor's earlier layout."""

    operators: set[str] = field(default_factory=set)
    written: list[tuple[torch.Tensor, Any]] = field(default_factory=list)
    random: bool = False
    flops: int = 0


class _Watch(fx.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, seen: _Seen) -> None:
        super().__init__()
        self._seen = seen

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen, kwargs = self._seen, kwargs or {}
        if not isinstance(op, _torch.OpOverload):
            return op(*args, **kwargs)
        seen.operators.add(str(op))
        seen.written += [(t, _layout(t)) for t in _tensors(_written_by(op, args, kwargs))]
        seen.random = seen.random or draws(op, args, kwargs)
        result = op(*args, **kwargs)
        seen.flops += operator_flops(op, args, kwargs, result)
        return result


def _written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    if not _torch.mutates(op) and "batch_norm" not in op.__name__:
        return []
    given = arguments_by_name(op, args, kwargs)
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if given.get("training"):  # Batch norm's schema does not admit to updating its statistics.
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


class _Observer(DryRun):
    def __init__(self, module: GraphModule, copier: Copier) -> None:
        super().__init__(module, copier)
        self.metas: dict[Node, Meta] = {}
        # An address could be used again after its tensor is freed, which would vary the plan.
        self._keys = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._fake_mode = fx.FakeTensorMode()
        self._descriptions: dict[Any, tuple[torch.Tensor, Any]] = {}

    def run_node(self, node: Node) -> Any:
        meta = self.metas[node] = {}
        result = self._watch(node, meta) if is_call(node) else super().run_node(node)
        if node.op == "placeholder":
            self._keys.update((_memory(tensor), _INPUTS) for tensor in _tensors(result))
        meta["val"] = _torch.tree_map_only(torch.Tensor, lambda t: self._describe(t)[0], result)
        # `OperatorSupport` reads these two, which torch's ShapeProp would have written.
        meta["type"] = type(result)
        if _tensors(result):
            meta["tensor_meta"] = map_aggregate(
                result, lambda x: self._describe(x)[1] if isinstance(x, torch.Tensor) else x
            )
        return result

    def _watch(self, node: Node, meta: Meta) -> Any:
        operands = [self.env[source] for source in node.all_input_nodes]
        callee = self.fetch_attr(str(node.target)) if node.op == "call_module" else None
        state = [] if callee is None else [*callee.parameters(), *callee.buffers()]
        tensors = _tensors(operands) + state
        containers = [(c, _contents(c)) for c in operands if isinstance(c, list | dict)]
        opaque = is_opaque(node) or not _is_torch_or_python(node, callee)
        # Opaque code may write through NumPy or a kernel of its own, past the dispatcher.
        kept = [(t, t.clone()) for t in tensors if opaque and _has_plain_data(t)]
        reads = [*map(self._key, tensors), *(self._container_key(c) for c, _ in containers)]

        seen = _Seen()
        with _Watch(seen):
            result = super().run_node(node)

        writes = [self._key(tensor) for tensor, _ in seen.written]
        writes += [self._key(tensor) for tensor, old in kept if not torch.equal(tensor, old)]
        writes += [self._container_key(c) for c, old in containers if _contents(c) != old]
        if node.op == "call_method" and str(node.target).endswith("_") and tensors:
            writes.append(reads[0])  # `requires_grad_` and `detach_` reach no operator.
        if callee is not None:  # In training it may update buffers that it now only reads.
            writes += map(self._key, callee.buffers())
        if opaque or seen.random:
            writes.append(WORLD)
        if tensors and _is_optional_copy(node, seen, result):
            self._keys[_memory(result)] = reads[0]
        meta[EFFECTS] = Effects(
            reads=tuple(reads),
            writes=tuple(dict.fromkeys(writes)),
            barrier=not tensors and not _tensors(result) and _is_a_switch(node),
            reshapes=any(_layout(t) != old and self._key(t) in reads for t, old in seen.written),
        )
        meta[FLOPS], meta[OPERATORS] = seen.flops, frozenset(seen.operators)
        return result

    def _key(self, tensor: torch.Tensor) -> Hashable:
        key: Hashable = self._keys.setdefault(_memory(tensor), next(self._numbers))
        return key

    @staticmethod
    def _container_key(container: Any) -> Hashable:
        """Lists and dicts cannot be referred to weakly, and few graphs write one."""
        return "list" if isinstance(container, list) else "dict"

    def _describe(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """A tensor like it that holds no memory, and its `TensorMetadata`."""
        if tensor.is_nested:
            return tensor.detach(), None
        if not _has_plain_data(tensor):
            return tensor.detach(), fx.tensor_metadata(tensor)
        key = _layout(tensor), tensor.dtype, tensor.device, tensor.requires_grad
        if key not in self._descriptions:
            with self._fake_mode:
                fake = torch.empty_strided(*key[0], dtype=tensor.dtype, device=tensor.device)
            self._descriptions[key] = fake, fx.tensor_metadata(tensor)
        return self._descriptions[key]


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return _tensors(list(value.values())) if isinstance(value, dict) else []


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _has_plain_data(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and _is_strided(tensor) and not tensor.is_quantized and not tensor.is_meta


def _memory(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if _is_strided(tensor) else tensor


def _layout(tensor: torch.Tensor) -> Any:
    return (tensor.shape, tensor.stride()) if _is_strided(tensor) else None


def _contents(container: list[Any] | dict[Any, Any]) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _home(code: Any) -> str:
    return getattr(code, "__module__", None) or ""


def _is_torch_or_python(node: Node, callee: torch.nn.Module | None) -> bool:
    if node.op == "call_method":
        return True
    code = [node.target] if callee is None else [type(module) for module in callee.modules()]
    homes = {_home(item).partition(".")[0] for item in code}
    return node.target is not print and homes.issubset(_TRANSPARENT_MODULES)


def _is_optional_copy(node: Node, seen: _Seen, result: Any) -> bool:
    copied = bool(seen.operators) and seen.operators <= _COPIES
    return copied and isinstance(result, torch.Tensor) and "clone" not in str(node.target)


def _is_a_switch(node: Node) -> bool:
    """Calls that turn on autocast, turn off gradients or seed a generator are of this kind."""
    return not isinstance(node.target, _torch.OpOverload) and _home(node.target).startswith(
        "torch."
    )
