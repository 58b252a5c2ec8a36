"""What decides whether work on a graph of Dynamo's holds in another run, besides its guards."""

import operator
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, cast

import torch
from torch._dynamo import pgo
from torch._functorch import config as aot_config
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.fx.node import _get_qualified_name, map_aggregate
from torch.nn.modules import module as modules

from fxsplit_backend._torch import fakes
from fxsplit_backend._torch.fakes import Incomparable
from fxsplit_backend._torch.symbolic import expression

_FIXED_PACKAGES = ("torch", "_operator", "operator", "math", "builtins")
_LITERALS = (bool, int, float, complex, str, type(None), type(...), Node)


def torch_settings() -> list[Any]:
    """Those that a trace depends on, and for which Dynamo has no guard."""
    configs: Any = torch._dynamo.config, aot_config
    items = (item for config in configs for item in sorted(config.get_config_copy().items()))
    hooks = modules._global_forward_hooks, modules._global_forward_pre_hooks
    group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return [
        [(name, value) for name, value in items if type(value) in (bool, int)],
        [*map(len, hooks), torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()],
        [_added_to(owner) for owner in (torch, torch.nn.functional, torch.Tensor)],
        os.environ.get("CUDA_VISIBLE_DEVICES"),
        group and (torch.distributed.get_rank(), torch.distributed.get_world_size()),
    ]


def _added_to(owner: Any) -> list[str]:
    """The names of its functions that are not torch's, such as those that a program has patched."""
    functions = (item for item in list(vars(owner).items()) if type(item[1]) is FunctionType)
    return sorted(name for name, function in functions if not _is_of_torch(function))


def shadowed_parts(module: torch.nn.Module) -> list[str]:
    """Its submodules and weights that an attribute of the same name hides."""
    return sorted(vars(module).keys() & {*module._modules, *module._parameters, *module._buffers})


def unseen_code(graph: GraphModule) -> str | None:
    """Names something in Dynamo's graph that torch's version does not stand for, and that
    AOTAutograd would trace with no guard on it."""
    # Python's operators lead to the special methods.
    if special := [name for name in _added_to(torch.Tensor) if name.startswith("__")]:
        return f"Tensor.{special[0]}"
    for node in graph.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            part = operator.attrgetter(node.target)(graph)
            found = unseen_code(part) if isinstance(part, GraphModule) else str(node.target)
        elif node.op == "call_method":
            method = getattr(torch.Tensor, node.target, None)
            is_added = isinstance(method, FunctionType) and not _is_of_torch(method)
            found = f"Tensor.{node.target}" if is_added else None
        else:
            found = None if node.op != "call_function" or _is_fixed(node.target) else _name(node)
        if found:
            return found
    return None


def _is_fixed(target: Any) -> bool:
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).partition(".")[0] in ("aten", "prims")
    if isinstance(target, HigherOrderOperator):  # A Triton kernel is in a table of the process.
        return target.cacheable() and "triton" not in target.name()
    try:
        name = _get_qualified_name(target)
        is_named = (
            pkgutil.resolve_name(name := name if "." in name else f"builtins.{name}") is target
        )
    except (AttributeError, ImportError, RuntimeError, ValueError):
        return False
    is_ours = not isinstance(target, FunctionType) or _is_of_torch(target)
    return is_named and is_ours and name.partition(".")[0] in _FIXED_PACKAGES


def _is_of_torch(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def _name(node: Node) -> str:
    target = node.target
    is_function = node.op == "call_function" and not isinstance(target, OpOverloadPacket)
    return _get_qualified_name(target) if is_function else str(target)  # type: ignore[arg-type]


def all_that_aot_autograd_reads(graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Of the graph being compiled, which has no `unseen_code`. Raises Incomparable."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    if len(placeholders) != len(inputs) or not all("grapharg" in n.meta for n in placeholders):
        raise Incomparable
    values, tensors = [node.meta.get("example_value") for node in placeholders], list[Any]()
    # Under `dynamic=True` a float is an argument, as a tensor whose item is a symbol.
    items = [getattr(value, "item_memo", None) if _is_a_float(value) else None for value in values]
    values = [v if item is None else str(item) for v, item in zip(values, items, strict=True)]
    with torch.no_grad():
        layouts = fakes.describe(values, tensors)
    memories: dict[int, int] = {}
    return [
        list(_rows(graph)),
        layouts,
        [memories.setdefault(fakes.memory_of(t), len(memories)) for t in tensors],
        [(type(x), x.is_inference(), x._is_view()) for x in inputs if torch.is_tensor(x)],
        [n.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") for n in placeholders],
        fakes.modes(),
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
    ]


def _is_a_float(value: Any) -> bool:
    return torch.is_tensor(value) and not value.dim() and value.dtype is torch.float64


def _rows(graph: GraphModule) -> Iterator[Any]:
    for node in graph.graph.nodes:
        stack = node.meta.get("nn_module_stack", {}).values()
        arguments = map_aggregate((node.args, node.kwargs), _literal)
        yield node.op, node.name, _name(node), arguments, node.stack_trace
        yield [(path, getattr(kind, "__mro__", kind)) for path, kind in stack]
        if node.op in ("get_attr", "call_module"):
            yield list(_rows(operator.attrgetter(node.target)(graph)))


def _literal(value: Any) -> Any:
    """Its `repr` says all about it."""
    is_torchs = type(value).__module__.startswith("torch") and not torch.is_tensor(value)
    if isinstance(value, _LITERALS) or (is_torchs and " at 0x" not in repr(value)):
        return value
    raise Incomparable


class SizeConditions:
    """What the graph being compiled assumes of its symbolic sizes."""

    def __init__(self, graph: GraphModule) -> None:
        self._shapes: Any = cast(Any, TracingContext.get().fake_mode).shape_env
        self._dynamos = {guard.expr for guard in self._shapes.guards}
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._values = [node.meta["example_value"] for node in placeholders]
        self._relations = len(TracingContext.get().guards_context.aotautograd_guards)

    def now(self) -> str:
        """The arguments' sizes, which a guard may have made equal, and their symbols' ranges."""
        shapes = (v.shape if torch.is_tensor(v) else [v] for v in self._values)
        sizes: Any = [expression(size) for shape in shapes for size in shape]
        symbols = sorted({s for size in sizes for s in getattr(size, "free_symbols", ())}, key=str)
        return repr((sizes, [self._shapes.var_to_range[symbol] for symbol in symbols]))

    def of_dynamo(self) -> list[str]:
        return sorted(map(str, self._dynamos))

    def added(self) -> list[Any]:
        """The guards that have come since. Raises Incomparable if there is more than those."""
        context = TracingContext.get().guards_context
        if (
            len(context.aotautograd_guards) > self._relations
            or self._shapes.num_deferred_runtime_asserts
        ):
            raise Incomparable
        return [guard.expr for guard in self._shapes.guards if guard.expr not in self._dynamos]

    def add(self, guards: Sequence[Any]) -> bool:
        """Adds them all if this call meets them all, and otherwise none."""
        hints = self._shapes.backed_var_to_val
        if not all(guard.xreplace(hints) == True for guard in guards):  # noqa: E712
            return False
        return all(map(self._shapes.evaluate_expr, guards))


def marking_symbolic_results(
    function: Callable[..., Any], axes: dict[int, set[int]]
) -> Callable[..., Any]:
    """Marks these axes of its results as AOTAutograd's wrapper does, for the next trace."""
    from torch._functorch._aot_autograd import runtime_wrappers as wrappers

    names = "mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper"  # Up to 2.12.
    mark = next(getattr(wrappers, name) for name in names if hasattr(wrappers, name))

    def call(*args: Any) -> Any:
        results = function(*args)
        for index, dims in axes.items():
            mark(results[index], dims)
        return results

    return call


def sizes_seen(code: CodeType) -> dict[Any, Any]:
    """Dynamo makes a size or a number symbolic once it has traced this code for two values."""
    own, states = (code.co_filename, code.co_firstlineno, code.co_name), pgo.get_code_state()
    found = (key for key in states if (key.filename, key.firstlineno, key.name) == own)
    return {key: dict(states[key].automatic_dynamic) for key in found}


def take_as_seen(seen: dict[Any, Any]) -> None:
    for key, sizes in seen.items():
        pgo.get_code_state()[key].automatic_dynamic.update(sizes)
