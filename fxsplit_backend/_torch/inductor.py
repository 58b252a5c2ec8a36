"""Inductor, called on a piece after Dynamo has finished."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._guards import tracing as in_context
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
    free_symbols,
)

from fxsplit_backend._torch.random import RandomState
from fxsplit_backend._torch.symbolic import expression
from fxsplit_backend._torch.tracing import tracing, without_modes


def inductor_compile(
    module: GraphModule, args: Sequence[Any], config: dict[str, Any]
) -> tuple[Callable[..., Any], Callable[[Sequence[Any]], bool]]:
    """Compile for arguments like `args`. Returns the code, and a test of whether a call fits it.

    Dynamo's guards are closed by the time a piece is lowered, so what Inductor assumes about sizes
    is collected in a shape environment of its own.
    """
    from torch._dynamo.source import ConstantSource
    from torch._inductor.compile_fx import compile_fx

    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)

    def fake(node: Node, arg: Any) -> Any:
        traced, source = node.meta["val"], ConstantSource(node.name)
        if isinstance(arg, torch.Tensor) and arg.dim() == 0:
            # With a source, its value would get a symbol that only Dynamo can take back.
            return mode.from_tensor(arg.detach(), static_shapes=True)
        if isinstance(arg, torch.Tensor):
            fixed = [isinstance(expression(size), int) for size in traced.shape]
            sizes = [DimDynamic.STATIC if f else DimDynamic.DYNAMIC for f in fixed]
            context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
            return mode.from_tensor(arg.detach(), source=source, symbolic_context=context)
        if type(arg) is int:
            symbol = shapes.create_unspecified_symbol(arg, source, DimDynamic.DYNAMIC)
            return shapes.create_symintnode(symbol, hint=arg, source=source)
        return arg

    placeholders = module.graph.find_nodes(op="placeholder")
    # On a GPU, Inductor draws inputs to time its kernels with.
    tensors = (x for x in args if isinstance(x, torch.Tensor))
    gpus = RandomState({x.device for x in tensors if not (x.is_cpu or x.is_meta)})
    with tracing(), without_modes(), gpus, torch.inference_mode(False), torch.no_grad():
        fakes = list(map(fake, placeholders, args))
        # Inductor's cache keeps its assumptions only about sizes that are arguments themselves.
        places = _places_of_symbols(fakes)
        own = _with_more_arguments(module, len(places))
        with in_context(TracingContext(mode)):
            inner: Any = compile_fx(own, [*fakes, *_read(fakes, places)], config_patches=config)
    compiled = (lambda *call: inner(*call, *_read(call, places))) if places else inner
    # Dynamo still guards what was traced as fixed. Of the rest, a size of 0 or 1 is fixed here.
    varying: Any = list(map(_if_varying, placeholders, fakes))
    guards = shapes.produce_guards_expression(varying, ignore_static=False)
    code = compile(guards or "True", "<guards>", "eval")
    literals = {i: arg for i, arg in enumerate(args) if type(arg) in (float, bool)}

    def fits(call: Sequence[Any]) -> bool:
        if any(call[i] != literal for i, literal in literals.items()):
            return False
        return not guards or bool(shapes.evaluate_guards_expression(code, call))  # type: ignore[arg-type]

    return compiled, fits


#: An argument's position, and a position among its `_numbers`.
_Place = tuple[int, int]


def _numbers(tensor: torch.Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


def _read(args: Sequence[Any], places: list[_Place]) -> list[Any]:
    return [_numbers(args[position])[index] for position, index in places]


def _places_of_symbols(fakes: Sequence[Any]) -> list[_Place]:
    places: dict[Any, _Place] = {}
    for position, fake in enumerate(fakes):
        if isinstance(fake, torch.Tensor) and fake.layout == torch.strided:
            for index, number in enumerate(map(expression, _numbers(fake))):
                if getattr(number, "is_Symbol", False):
                    places.setdefault(number, (position, index))
    return list(places.values())


def _with_more_arguments(module: GraphModule, count: int) -> GraphModule:
    own = copy.deepcopy(module)
    with own.graph.inserting_before(next(n for n in own.graph.nodes if n.op != "placeholder")):
        for index in range(count):
            own.graph.placeholder(f"fxsplit_size_{index}")
    own.recompile()
    return own


def _if_varying(node: Node, fake: Any) -> Any:
    if isinstance(fake, torch.Tensor):
        return fake if fake.dim() and free_symbols(node.meta["val"]) else None
    return fake if isinstance(fake, torch.SymInt) else None
