"""Turns ATen nodes into values, by the rules or by torch's own definitions."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import (
    CACHE,
    SYMBOLIC,
    memory_order,
    op_name,
    tensors_of,
    value_of,
)
from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.definitions import definition_of
from fxsplit_backend.ir.eligibility import (
    HALVES,
    MAX_GROWTH,
    kind_of,
    require_eligible,
)
from fxsplit_backend.ir.memory import strided_view
from fxsplit_backend.ir.passes import finished
from fxsplit_backend.ir.program import Port, Program
from fxsplit_backend.ir.rules import RULES
from fxsplit_backend.ir.value import (
    FLOAT,
    INT,
    Size,
    Unsupported,
    Value,
    cast,
    constant,
    credit,
    within,
)
from fxsplit_backend.ir.verified_ops import require_verified

#: A half-precision constant of this many elements stays so, which halves the memory read.
_LARGE = 1 << 16
_MAX_DEPTH = 12
_SCALAR_DTYPES = {
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float32,
    torch.SymBool: torch.bool,
}


def translate(module: GraphModule) -> Program:
    translator = _Translator()
    inputs = [translator.argument(node) for node in module.graph.find_nodes(op="placeholder")]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        results = translator.graph(module, inputs)
    traced: Any = module.graph.output_node().args[0]
    for node, result in zip(traced, results, strict=True):
        translator.result(value_of(node), result)
    finished("translate", translator.program)
    return translator.program


def translate_alone(node: Node) -> Program:
    """The node as a program of its own, with the results that its graph uses."""
    translator = _Translator(folds=False)
    known = {source: translator.argument(source) for source in node.all_input_nodes}
    result = translator.node(node, known)
    if isinstance(result, tuple | list):
        picked = [user.args[1] if user.target is operator.getitem else None for user in node.users]
        result = [item for slot, item in enumerate(result) if slot in picked or None in picked]
    found = [item for item in _torch.tree_leaves(result) if isinstance(item, Value)]
    translator.program.results = found
    for value in translator.program.values():
        if value.op == "unavailable":
            raise Unsupported(value.attrs["reason"])
    require_verified(node)
    finished(f"the rule for {op_name(node)}", translator.program)
    return translator.program


class _NoSuchOperator(Unsupported):
    def __init__(self, node: Node) -> None:
        super().__init__("the engine has no such operator")
        self.operator = op_name(node)


def _because_of_a_part(node: Node, error: Unsupported) -> str:
    if not isinstance(error, _NoSuchOperator):
        return f"the engine has no such operator, and for a step of torch's definition {error}"
    if error.operator == op_name(node):
        return str(error)
    return f"{error}, nor {error.operator}, by which torch defines it"


class _Translator:
    """A node's translation is a value, a real tensor, a Python number, or a tuple of them."""

    def __init__(self, *, folds: bool = True) -> None:
        self.program = Program([], [], [])
        self._folds = folds
        self._sizes: dict[Any, Size] = {}
        self._depth = 0

    def argument(self, node: Node) -> Any:
        traced, position = value_of(node), len(self.program.arguments)
        if isinstance(traced, torch.Tensor):
            port = dataclasses.replace(_port(traced), is_cache=CACHE in node.meta)
        elif isinstance(traced, SYMBOLIC):
            port = Port(_SCALAR_DTYPES[type(traced)], (), (), _torch.expression(traced))
        elif isinstance(traced, int | float):
            self.program.arguments.append(None)
            return traced
        else:
            raise Unsupported(f"one of its inputs is a {type(traced).__name__}")
        self.program.arguments.append(port)
        shape = [None if size == -1 else size for size in port.engine_shape]
        value = Value("input", (), kind_of(port.dtype), shape, position=position)
        value.origins = (node.name,)
        if port.sizes:
            value.shape = self._shape([port.sizes[axis] for axis in port.order], value)
        return self._settle(shapes.permute(value, shapes.inverse(port.order)), traced)

    def result(self, traced: Any, result: Any) -> None:
        if not isinstance(traced, torch.Tensor):
            raise Unsupported(f"an engine cannot return a {type(traced).__name__}")
        port = _port(traced)
        self.program.result_ports.append(port)
        value = self._lift(result)
        self.program.results.append(shapes.permute(value, port.order))
        credit(self.program.results[-1], value.origins)

    def graph(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        known = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                known[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                known[node] = self.node(node, known)
                for leaf in _torch.tree_leaves(known[node]) if self._depth == 0 else ():
                    if isinstance(leaf, Value):
                        credit(leaf, (node.name,))
        return map_arg(module.graph.output_node().args[0], known.__getitem__)

    def node(self, node: Node, known: dict[Node, Any]) -> Any:
        resolved: Any = map_arg((node.args, node.kwargs), known.__getitem__)
        args, kwargs = resolved
        target: Any = node.target
        if target is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if isinstance(target, type) and issubclass(target, tuple):  # A definition's named results.
            return list(args)
        traced, given = value_of(node), [known[source] for source in node.all_input_nodes]
        if self._folds and _is_constant_work(node, given):
            return target(*args, **kwargs)
        require_eligible(node)
        if isinstance(traced, torch.Tensor) and 0 in (sizes := _port(traced).sizes):
            shape = [self._sizes.get(size, size) for size in sizes]
            return Value("empty", (), kind_of(traced.dtype), shape)
        rule = RULES.get(target) or RULES.get(getattr(target, "overloadpacket", None))
        if (rule := rule or RULES.get(str(target))) is None:
            return self._settle(self._by_definition(node, given), traced)
        if isinstance(target, _torch.OpOverload):
            args = _torch.all_arguments(target, args, kwargs)
        result = rule(node, *_torch.tree_map_only(torch.Tensor, self._lift, list(args)))
        if traced is None and isinstance(result, Value):
            self.program.assertions.append(result)
        return self._settle(result, traced)

    def _by_definition(self, node: Node, given: list[Any]) -> Any:
        definition = definition_of(node) if self._depth < _MAX_DEPTH else None
        if definition is None:
            raise _NoSuchOperator(node)
        self._depth += 1
        try:
            return self.graph(definition, given)
        except Unsupported as error:
            if self._depth > 1:
                raise
            raise Unsupported(_because_of_a_part(node, error)) from error
        finally:
            self._depth -= 1

    def _settle(self, result: Any, traced: Any) -> Any:
        """Give a rule's result the kind, the range and the sizes that were traced."""
        if isinstance(traced, tuple | list):
            return [self._settle(*pair) for pair in zip(result, traced, strict=True)]
        if isinstance(traced, torch.SymInt):
            size = _torch.expression(traced)
            return size if isinstance(size, int) else self._sizes.setdefault(size, result)
        if not isinstance(traced, torch.Tensor) or not isinstance(result, Value):
            return result
        # A float64 here is an unused slot, or `require_eligible` would have refused.
        if result.op == "unavailable" or traced.dtype is torch.float64:
            return result
        value = cast(result, kind_of(traced.dtype))
        if value.kind is INT and traced.dtype is not torch.int64:
            info = torch.iinfo(traced.dtype)
            value = within(value, info.min, info.max, f"a value overflows {traced.dtype}")
        sizes = list(map(_torch.expression, traced.shape))
        if len(sizes) != value.rank or any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(sizes, value.shape, strict=True)
        ):
            raise Unsupported("the engine's result would have another shape")
        value.shape = self._shape(sizes, value)
        return value

    def _shape(self, sizes: Sequence[Any], value: Value) -> tuple[Size, ...]:
        return tuple(
            size if isinstance(size, int) else self._sizes.setdefault(size, own)
            for size, own in zip(sizes, value.shape, strict=True)
        )

    def _lift(self, tensor: Any) -> Value:
        if isinstance(tensor, Value):
            return tensor
        kind = kind_of(tensor.dtype)
        tensor = tensor.resolve_neg()
        half = tensor.dtype in HALVES and tensor.numel() >= _LARGE
        if kind is FLOAT and not half:
            tensor = tensor.float()
        self.program.weights.append(tensor)
        if half:
            array = strided_view(tensor)
            return Value("constant", (), FLOAT, array.shape, array=array, stored=tensor.dtype)
        return constant(strided_view(tensor), kind)


def _port(traced: torch.Tensor) -> Port:
    sizes = tuple(map(_torch.expression, traced.shape))
    order = memory_order(traced)
    stretched = [axis for axis in order if sizes[axis] != 1]
    in_place = stretched == sorted(stretched) or not _torch.is_dense(traced)
    return Port(traced.dtype, sizes, tuple(range(traced.dim()) if in_place else order))


def _is_constant_work(node: Node, given: list[Any]) -> bool:
    leaves = _torch.tree_leaves(given)
    if any(isinstance(leaf, Value) for leaf in leaves) or "empty" in op_name(node):
        return False
    if getattr(node.target, "is_view", False):
        return True
    made = sum(math.prod(map(_torch.hint, tensor.shape)) for tensor in tensors_of(node))
    return made <= MAX_GROWTH + sum(t.numel() for t in leaves if isinstance(t, torch.Tensor))
