"""Inductor, called on a piece after Dynamo has finished."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
    free_symbols,
)

from fxsplit_backend._torch.dynamo import compiling
from fxsplit_backend._torch.symbolic import expression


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
    with compiling(), torch.inference_mode(False), torch.no_grad():
        fakes = list(map(fake, placeholders, args))
        with tracing(TracingContext(mode)):
            compiled: Any = compile_fx(copy.deepcopy(module), fakes, config_patches=config)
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


def _if_varying(node: Node, fake: Any) -> Any:
    if isinstance(fake, torch.Tensor):
        return fake if fake.dim() and free_symbols(node.meta["val"]) else None
    return fake if isinstance(fake, torch.SymInt) else None
