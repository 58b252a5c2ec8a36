"""Has like layers share their symbolic sizes, so that tracing works each one out once."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

_ARITHMETIC = "add sub mul int_floordiv mod sym_max sym_min eq ne lt le gt ge and_ or_".split()  # noqa: SIM905


@contextlib.contextmanager
def arithmetic_once() -> Iterator[None]:
    """Every tensor's strides, extent and contiguity are worked out anew, and each step of that
    becomes a node of the graph: a dozen dead ones for each operator."""
    known: dict[Hashable, Any] = {}

    def remembering(compute: Callable[..., Any]) -> Callable[..., Any]:
        def method(a: Any, b: Any) -> Any:
            if a._hint is None or getattr(b, "_hint", None) is None:  # It depends on data.
                return compute(a, b)
            mode, shapes = get_proxy_mode(), a.shape_env
            operands = a._expr, a.pytype, b._expr, b.pytype
            key = compute, mode and mode.tracer, shapes, len(shapes.replacements), operands
            if (result := known.get(key)) is None:
                result = known[key] = compute(a, b)
            return result

        return method

    def maybe_as_int(size: Any) -> int | None:
        shapes = size.shape_env
        key = shapes, shapes and len(shapes.replacements), size._expr
        if key not in known:
            known[key] = as_int(size)
        return known[key]

    as_int = SymNode.maybe_as_int
    methods: Any = {f"_{name}": remembering(getattr(SymNode, f"_{name}")) for name in _ARITHMETIC}
    with mock.patch.multiple(SymNode, maybe_as_int=maybe_as_int, **methods):
        yield


@contextlib.contextmanager
def symbols_by_group(group_of: Callable[[str], str | None]) -> Iterator[None]:
    """Equal sizes get one symbol, and so a guard that they stay equal, if their paths in the frame
    are of one group. torch's cache of fake results then serves each layer after the first."""
    create, symbols = ShapeEnv.create_symbol, dict[Hashable, Any]()

    @functools.wraps(create)
    def create_symbol(shapes: Any, value: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        kind = args[0] if args else kwargs.get("dynamic_dim")
        make = functools.partial(create, shapes, value, source, *args, **kwargs)
        if kind is not DimDynamic.DYNAMIC or not (group := group_of(source.name)):
            return make()
        key = shapes, group, value
        if key not in symbols:
            symbols[key] = make()
        return symbols[key]

    with mock.patch.object(ShapeEnv, "create_symbol", create_symbol):
        yield
