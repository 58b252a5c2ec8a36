"""Operators: their names, schemas and definitions."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from fxsplit_backend._torch.tracing import tracing, without_modes


def operator_name(operator: Any) -> str | None:
    """ "aten.gelu" for an operator and "aten.gelu.default" for an overload; else None."""
    if isinstance(operator, torch.library.CustomOpDef):
        operator = operator._opoverload
    if isinstance(operator, HigherOrderOperator):
        return f"higher_order.{operator.name()}"
    return str(operator) if isinstance(operator, OpOverload | OpOverloadPacket) else None


def operator_names() -> set[str]:
    """Every registered operator and overload, as `operator_name` spells them."""
    names = {f"higher_order.{name}" for name in torch._ops._higher_order_ops}
    for qualified in torch._C._dispatch_get_all_op_names():
        packet, _, overload = qualified.partition(".")
        packet = packet.replace("::", ".")
        names.update((packet, f"{packet}.{overload or 'default'}"))
    return names


def mutates(operator: Any) -> bool:
    return isinstance(operator, OpOverload) and operator._schema.is_mutable


def all_arguments(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of a call in the order of the schema, with defaults filled in."""
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def fake_mode_of(node: Node) -> FakeTensorMode | None:
    """The mode in which a node's values were traced."""
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


def decompose(node: Node) -> GraphModule | None:
    """torch's own definition of an ATen node in simpler operators, over `node.all_input_nodes`."""
    from torch._decomp import decomposition_table

    operator = node.target
    if not isinstance(operator, OpOverload):
        return None
    definition = decomposition_table.get(operator) or operator.decompose
    inputs = node.all_input_nodes
    values = [source.meta["val"] for source in inputs]

    def run(*traced: Any) -> Any:
        given = dict(zip(inputs, traced, strict=True))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), given.__getitem__)
        result = definition(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return result

    mode = fake_mode_of(node)
    if mode is None:
        return None
    # Several inputs may share one traced value, which the tracer would take for one input.
    with tracing(), without_modes(), mode, enable_python_dispatcher(), torch.no_grad():
        values = tree_map_only(torch.Tensor, torch.Tensor.detach, values)
        with _as_when_planned(mode.shape_env):
            return make_fx(run)(*values)


def _as_when_planned(shapes: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps a definition from guarding against a size of 1, in a loaded graph that allows it."""
    is_loaded = hasattr(shapes, "fxsplit_values")
    if is_loaded and any(1 in shapes.var_to_range[size] for size in shapes.backed_var_to_val):
        return shapes_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return contextlib.nullcontext()
