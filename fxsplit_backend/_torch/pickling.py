"""Pickles what a trace leaves behind: graphs, their traced values, operators and bytecode.

It is read back only by the same versions of Python, torch and fxsplit.
"""

import builtins
import functools
import importlib
import io
import marshal
import operator
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._guards import SLoc
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ValueRangesSLoc

from fxsplit_backend._torch import sources
from fxsplit_backend._torch.fx import DeferredModule
from fxsplit_backend._torch.symbolic import expression, fake_tensor
from fxsplit_backend._torch.tracing import without_modes

_SYMBOLIC = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_HARMLESS = {*sys.stdlib_module_names, "functorch", "sympy"}


def dumps(thing: Any, outside: Callable[[Any], Any] = lambda thing: None) -> bytes:
    """`outside` gives a key for each object that is to be left out, and None for the others."""
    file = io.BytesIO()
    pickler: Any = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.outside = outside
    with without_modes():
        pickler.dump(thing)
    return file.getvalue()


def loads(
    data: bytes,
    outside: Callable[[Any], Any] = lambda key: None,
    renamed: Mapping[str, str] | None = None,
    *,
    imports_packages: bool = True,
) -> Any:
    """`renamed` has the names that Python modules go by now, as a script's does once imported.

    Unless it `imports_packages`, one that the program has not imported is an ImportError.
    """
    unpickler: Any = _Unpickler(io.BytesIO(data))
    unpickler.imports_packages = imports_packages
    unpickler.renamed, unpickler.outside = renamed or {}, outside
    with without_modes(), torch.inference_mode(False):
        return unpickler.load()


class _Pickler(pickle.Pickler):
    outside: Any

    def persistent_id(self, thing: Any) -> Any:
        return self.outside(thing)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, FakeTensor):
            if thing.layout is not torch.strided or thing.is_nested:
                raise pickle.PicklingError("a sparse or nested tensor cannot be stored")
            numbers = (*thing.shape, *thing.stride(), thing.storage_offset())
            terms = tuple(map(expression, numbers))
            return _fake, (thing.fake_mode.shape_env, thing.dtype, thing.device, terms)
        if type(thing) in _SYMBOLIC:
            return _symbolic, (thing.node.shape_env, _SYMBOLIC[type(thing)], thing.node.expr)
        if isinstance(thing, ShapeEnv):
            return _shape_env, (dict(thing.backed_var_to_val), dict(thing.var_to_range))
        if isinstance(thing, GraphModule):
            return _graph_module, _rows_of(thing)
        if isinstance(thing, Node):
            return _node, (thing.graph.owning_module, thing.name)
        if isinstance(thing, OpOverload):
            return _operator, (str(thing),)
        if isinstance(thing, HigherOrderOperator):
            return _operator, (f"higher_order.{thing.name()}",)
        if isinstance(thing, sources.Source):
            return sources.assemble, (type(thing), sources.fields_of(thing))
        if isinstance(thing, ModuleType):
            return _module, (imported_as(vars(thing)),)
        if _is_a_lambda_of_dynamos(thing):
            return _function, (thing.__code__, sys.modules[thing.__module__])
        if isinstance(thing, CodeType):  # Dynamo's constants need not be ones that marshal takes.
            constants = tuple(Namespace.of(constant) for constant in thing.co_consts)
            return _code, (marshal.dumps(thing.replace(co_consts=())), constants)
        return NotImplemented


def _is_a_lambda_of_dynamos(thing: Any) -> bool:
    """Its bytecode has one as a constant, for a graph break in a comprehension."""
    is_lambda = type(thing) is FunctionType and thing.__name__ == "<lambda>"
    return is_lambda and thing.__module__ == "torch._dynamo.codegen" and not thing.__closure__


def imported_as(scope: Mapping[str, Any]) -> Any:
    """A module may go by another's name, as `_collections_abc` does."""
    if not isinstance(name := scope.get("__name__"), str):
        return None
    is_own = getattr(sys.modules.get(name), "__dict__", None) is scope
    return name if is_own else getattr(scope.get("__spec__"), "name", name)


class Namespace(NamedTuple):
    """Stands for the globals of a Python module."""

    module: ModuleType

    @staticmethod
    def of(thing: Any) -> Any:
        """Anything else stays as it is."""
        named = sys.modules.get(imported_as(thing)) if type(thing) is dict else None
        return next((Namespace(m) for m in (named, builtins) if m and vars(m) is thing), thing)

    @staticmethod
    def resolve(thing: Any) -> Any:
        return vars(thing.module) if isinstance(thing, Namespace) else thing


class _Unpickler(pickle.Unpickler):
    renamed: Mapping[str, str]
    imports_packages: bool
    outside: Any

    def persistent_load(self, key: Any) -> Any:
        return self.outside(key)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _module.__name__):
            return lambda stored: _module(self._name_now(stored))
        return super().find_class(self._name_now(module), name)

    def _name_now(self, stored: str) -> str:
        name = self.renamed.get(stored, stored)
        package = name.partition(".")[0]
        if not (self.imports_packages or package in sys.modules or package in _HARMLESS):
            raise ImportError(f"this program has not imported {package}")
        return name


def _module(name: str) -> ModuleType:
    return sys.modules.get(name) or importlib.import_module(name)


def _function(code: CodeType, module: ModuleType) -> FunctionType:
    return FunctionType(code, vars(module))


def _code(bare: bytes, constants: tuple[Any, ...]) -> CodeType:
    code: CodeType = marshal.loads(bare)
    return code.replace(co_consts=tuple(map(Namespace.resolve, constants)))


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _shape_env(hints: Mapping[Any, Any], ranges: Mapping[Any, Any]) -> ShapeEnv:
    env = ShapeEnv()
    for symbol, bounds in ranges.items():
        env.var_to_range[symbol] = bounds
        env.var_to_range_sloc[symbol] = ValueRangesSLoc(SLoc(None, None), SLoc(None, None))
        env.var_to_sources[symbol] = [torch._dynamo.source.ConstantSource(symbol.name)]
    env.backed_var_to_val.update(hints)
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
    env.fxsplit_values = mode, {}  # type: ignore[attr-defined]
    return env


def _symbolic(env: Any, kind: str, term: Any) -> Any:
    if isinstance(term, int):
        return term
    if (kind, term) not in (made := env.fxsplit_values[1]):
        value = term.xreplace(env.backed_var_to_val)
        hint = None if getattr(value, "free_symbols", None) else getattr(builtins, kind)(value)
        node = torch.fx.experimental.sym_node.SymNode(term, env, getattr(builtins, kind), hint)
        made[kind, term] = next(k for k, name in _SYMBOLIC.items() if name == kind)(node)
    return made[kind, term]


def _fake(env: Any, dtype: torch.dtype, device: torch.device, terms: tuple[Any, ...]) -> Any:
    """Like values are one object: making one takes far longer than making a node."""
    mode, made = env.fxsplit_values
    if (key := (dtype, device, terms)) not in made:
        made[key] = fake_tensor(mode, dtype, device, [_symbolic(env, "int", t) for t in terms])
    return made[key]


class _Earlier:
    """Stands for a node in the arguments of a later one."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Row(NamedTuple):
    op: str
    target: Any
    arguments: Any
    name: str
    meta: dict[str, Any]


def _rows_of(module: GraphModule) -> tuple[list[_Row], dict[str, Any]]:
    nodes, texts = module.graph.nodes, dict[Any, Any]()
    earlier: Any = {node: _Earlier(node.name) for node in nodes}.__getitem__
    rows = [
        _Row(n.op, n.target, torch.fx.map_arg((n.args, n.kwargs), earlier), n.name, _meta(n, texts))
        for n in nodes
    ]
    names = [node.target for node in nodes if node.op in ("get_attr", "call_module")]
    return rows, {name: operator.attrgetter(name)(module) for name in names}


def _meta(node: Node, texts: dict[Any, Any]) -> dict[str, Any]:
    """Classes and functions go by their names, as after `torch.export`. `texts` has one each."""
    meta = {k: v for k, v in node.meta.items() if k == "val" or k.startswith("fxsplit_")}
    modules = node.meta.get("nn_module_stack", {})
    named = {
        "stack_trace": node.stack_trace,
        "nn_module_stack": {key: (path, _name(kind)) for key, (path, kind) in modules.items()},
        "source_fn_stack": [
            (name, type if isinstance(f, type) else getattr(f, "__name__", str(f)))
            for name, f in node.meta.get("source_fn_stack", [])[-1:]
        ],
    }
    return meta | {key: texts.setdefault(repr(text), text) for key, text in named.items() if text}


def _name(kind: type | str) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


_nodes: weakref.WeakKeyDictionary[GraphModule, dict[str, weakref.ref[Node]]]
_nodes = weakref.WeakKeyDictionary()


def _graph_module(rows: Sequence[_Row], attributes: dict[str, Any]) -> GraphModule:
    graph, nodes = Graph(), dict[str, Node]()

    def resolve(item: Any) -> Any:
        return nodes[item.name] if type(item) is _Earlier else item

    for row in rows:
        args, kwargs = torch.fx.node.map_aggregate(row.arguments, resolve)
        nodes[row.name] = graph.create_node(row.op, row.target, args, kwargs, row.name)
        nodes[row.name].meta = row.meta
    module = DeferredModule(attributes, graph)
    _nodes[module] = {name: weakref.ref(node) for name, node in nodes.items()}
    return module


def _node(module: GraphModule, name: str) -> Node | None:
    return _nodes[module][name]()
