"""Which results of Dynamo's graph go straight to the caller of the compiled function."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.base import VariableTracker
from torch.fx import GraphModule, Node

from fxsplit_backend._torch.dynamo import graph_break_after

#: From `torch.compile`'s wrapper to a module's `forward`. They return what that returns.
_HANDING_ON = {
    ("torch._dynamo.external_utils", "inner"),
    ("torch.nn.modules.module", "_wrapped_call_impl"),
    ("torch.nn.modules.module", "_call_impl"),
}


def returned_by_frame(graph: GraphModule) -> set[int] | None:
    """The positions of those that the traced frame returns, in any container, and stores nowhere
    else. None if the frame goes on after the graph."""
    if graph_break_after(graph) is not None:
        return None
    tracer = InstructionTranslator.current_tx().output.root_tx
    effects = tracer.output.side_effects

    def within(variables: Any) -> dict[int, Any]:
        found, seen = dict[int, Any](), dict[int, Any]()

        def note(variable: Any) -> None:
            found[id(variable)] = variable
            VariableTracker.visit(note, effects.store_attr_mutations.get(variable), seen)

        VariableTracker.visit(note, variables, seen)
        return found

    def nodes(variables: dict[int, Any]) -> set[Node]:
        return {v.proxy.node for v in variables.values() if type(v) is TensorVariable}

    # Of an object that was there before, Dynamo holds only what has changed, and where that lies.
    returned = within(tracer.stack[-1:])
    roots = {variable.source for variable in returned.values()} - {None}
    older = [v for v in effects._get_modified_vars() if not _is_new(v)]
    inside = [v for v in older if id(v) in returned or not roots.isdisjoint(_owners(v.source))]
    outside = [v for v in older if not any(v is other for other in inside)]
    own = nodes(returned | within(inside)) - nodes(within(outside))
    results: Any = graph.graph.output_node().args[0]
    return {place for place, node in enumerate(results) if node in own}


def _owners(source: Any) -> Iterator[Any]:
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _is_new(variable: Any) -> bool:
    return type(variable.mutation_type).__name__.endswith("New")


def _callers(frame: FrameType | None) -> list[tuple[str, str]] | None:
    """From this frame to `torch.compile`'s wrapper: each one's module and function."""
    found = []
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        found.append((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        frame = frame.f_back
    return None if frame is None else found


def traces_the_outermost() -> bool:
    """Under `torch.compile`: whether Dynamo is tracing the very function that it was given."""
    working = [place for place in _callers(sys._getframe()) or () if place not in _HANDING_ON]
    return working[-1:] == [("torch._dynamo.convert_frame", "__call__")]


def runs_in_the_outermost() -> bool:
    """The same for a graph's function, which calls this. Dynamo reuses a trace wherever it fits."""
    if (callers := _callers(sys._getframe(2))) is None:
        return False
    others = [place for place in callers if place[0] != "torch._dynamo.eval_frame"]
    return _HANDING_ON.issuperset(others[1:])  # The first is the traced frame.
