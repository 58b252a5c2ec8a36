"""Traces graphs whose symbolic sizes may be 1, so that one graph serves every batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._subclasses import fake_impls
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fxsplit_backend._torch.symbolic import expression, is_dense


@contextlib.contextmanager
def sizes_from_one(may_be_zero: Callable[[str], bool]) -> Iterator[None]:
    """Dynamo's graphs for symbolic sizes hold from 2 up. Those of a trace inside hold for 1 too.
    A size that `may_be_zero`, by its path in the frame, holds from 0.

    Nor do they end at the batch size where torch would pick another kernel for a convolution. Up to
    two spatial axes, the CPU's kernels all give the same layout. Nor do they take a short cut that
    only a batch of 1 allows, to flatten a slice for a product or to match attention's mask.

    A slice's bound is guarded as needed, or else its size would count as read from the data.
    """

    def unguarded(choose: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            x = args[0] if args else kwargs["input"]
            env = getattr(getattr(x, "fake_mode", None), "shape_env", None)
            if env is None or x.dim() > 4 or x.fake_device.type != "cpu":
                return choose(*args, **kwargs)
            with env.suppress_guards():
                return choose(*args, **kwargs)

        return call

    def slice_index(size: Any, index: Any) -> Any:
        found = usual_index(size, index)
        if found is not None or has_free_unbacked_symbols((size, index)):
            return found
        if index >= 0:
            return torch.sym_min(index, size)
        return index + size if index >= -size else 0  # torch 2.11 finds no size from a `max`.

    usual_index = fake_impls._compute_slice_index
    signed = mock.patch.object(fake_impls, "_compute_slice_index", slice_index)
    names = "_select_conv_backend", "_conv_determine_backend_memory_format"
    choosers: dict[str, Any] = {name: unguarded(getattr(torch._C, name)) for name in names}
    from_one = shapes_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    sliced = _wrapping(torch.ops.aten.matmul.default, _with_dense_rows)
    masked = _wrapping(torch.ops.aten.scaled_dot_product_attention.default, _with_mask_for_each)
    ranged = mock.patch.object(ShapeEnv, "create_symbol", _with_true_ranges(may_be_zero))
    with from_one, ranged, sliced, masked, signed, mock.patch.multiple(torch._C, **choosers):
        yield


def _with_true_ranges(may_be_zero: Callable[[str], bool]) -> Callable[..., Any]:
    """torch lets a size be 0, but tells sympy that it is positive, so no test for 0 is guarded."""
    create = ShapeEnv.create_symbol

    @functools.wraps(create)
    def create_symbol(shapes: Any, value: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        is_a_size = has_sizes_from_one() and kwargs.get("do_not_specialize_zero_one")
        if not (is_a_size and type(value) is int and kwargs.get("positive", True)):
            return create(shapes, value, source, *args, **kwargs)
        least = int(value > 0 and not may_be_zero(source.name))
        kwargs["positive"] = True if least else None
        symbol = create(shapes, value, source, *args, **kwargs)
        if symbol in shapes.var_to_range:
            shapes.var_to_range[symbol] &= ValueRanges(least, int_oo)
        return symbol

    return create_symbol


@contextlib.contextmanager
def _wrapping(op: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Only tracing goes through the Python dispatcher, whose kernel for a composite this wraps."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    usual = op.py_kernels.get(key) or functools.partial(op._op_dk, key)
    kernels = {key: functools.partial(wrapper, usual)}
    with mock.patch.dict(op.py_kernels, kernels), mock.patch.dict(op._dispatch_cache, clear=True):
        yield


def _with_dense_rows(multiply: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    is_sliced = a.dim() > b.dim() == 2 and a.layout is torch.strided and not is_dense(a)
    return multiply(a.clone(memory_format=torch.contiguous_format) if is_sliced else a, b)


def _with_mask_for_each(
    attend: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any = None, *rest: Any, **named: Any
) -> Any:
    if mask is None or not mask.dim() == q.dim() == 4:
        return attend(q, k, v, mask, *rest, **named)
    if expression(mask.shape[0]) == 1:
        mask = mask.expand(q.shape[0], -1, -1, -1)
    # torch 2.11 asks whether the mask's batch is 1 before it asks whether it is the queries'.
    with _denied(mask.shape[0] == 1):
        return attend(q, k, v, mask, *rest, **named)


def _denied(question: Any) -> contextlib.AbstractContextManager[Any]:
    """A symbolic question gets a no, and leaves no guard, unless other guards settle it."""
    if not isinstance(question, torch.SymBool):
        return contextlib.nullcontext()
    env: Any = question.node.shape_env
    usual, asked = env.evaluate_sym_node, question.node.expr

    def answer(node: Any, *args: Any, **kwargs: Any) -> Any:
        is_open = node.expr == asked and env._maybe_evaluate_static(asked) is None
        return not is_open and usual(node, *args, **kwargs)

    return mock.patch.object(env, "evaluate_sym_node", answer)


def trace_again_with_sizes_from_two() -> NoReturn:
    """From a backend, inside `sizes_from_one`."""
    shapes_config.backed_size_oblivious = False
    raise TensorifyScalarRestartAnalysis  # The one restart that Dynamo lets a backend ask for.


def has_sizes_from_one() -> bool:
    return bool(shapes_config.backed_size_oblivious)
