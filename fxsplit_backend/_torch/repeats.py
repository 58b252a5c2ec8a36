"""Spares Dynamo work that each of a model's layers would repeat."""

import contextlib
import traceback
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo import output_graph
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.lists import SizeVariable
from torch._subclasses.fake_tensor import FakeTensor

from fxsplit_backend._torch.symbolic import expression

#: An attribute of Dynamo's state of one trace.
_SIZES = "fxsplit_sizes"


@contextlib.contextmanager
def sizes_remembered() -> Iterator[None]:
    """Dynamo adds a node for each axis whenever code reads a symbolic shape. Inside, a shape whose
    sizes have all been read before adds none."""
    usual = TensorVariable.method_size

    def method_size(tensor: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if (constant := usual(tensor, tx, *args, **kwargs)) is not None or args or kwargs:
            return constant
        fake, output = tensor.proxy.node.meta.get("example_value"), tx.output
        if type(fake) is not FakeTensor or output.current_tracer is not output.root_tracer:
            return None
        numbers: Any = () if fake.is_nested else fake.shape
        if not numbers or not all(type(n) is int or n.node.has_hint() for n in numbers):
            return None
        known, sizes = vars(output).setdefault(_SIZES, {}), list(map(expression, fake.shape))
        if all(type(size) is int or size in known for size in sizes):
            return SizeVariable([known.get(n) or ConstantVariable.create(n) for n in sizes])
        shape: Any = wrap_fx_proxy(
            tx, output.create_proxy("call_method", "size", (tensor.proxy,), {})
        )
        known |= {n: item for n, item in zip(sizes, shape.items, strict=True) if type(n) is not int}
        return shape

    with mock.patch.object(TensorVariable, "method_size", method_size):
        yield


@contextlib.contextmanager
def stacks_remembered() -> Iterator[None]:
    """Dynamo formats each node's whole stack. Inside, it formats each line of it once."""
    lines: dict[Hashable, str] = {}

    class Stack(traceback.StackSummary):
        @classmethod
        def from_list(cls, a_list: Iterable[Any]) -> "Stack":
            return cls(super().from_list(a_list))

        def format_frame_summary(self, frame_summary: Any, **kwargs: Any) -> str:
            frame = frame_summary
            place = frame.filename, frame.lineno, frame.colno, frame.end_lineno, frame.end_colno
            if (key := (*place, frame.name)) not in lines:
                lines[key] = super().format_frame_summary(frame, **kwargs)
            return lines[key]

    own = types.SimpleNamespace(**vars(traceback) | {"StackSummary": Stack})
    with mock.patch.object(output_graph, "traceback", own):
        yield
