"""Which results of Dynamo's graph go straight to the caller of the compiled function."""

import sys
from types import FrameType
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.base import VariableTracker
from torch.fx import GraphModule

from fxsplit_backend._torch.dynamo import graph_break_after

#: From `torch.compile`'s wrapper to a module's `forward`. They return what that returns.
_HANDING_ON = {
    ("external_utils.py", "inner"),
    ("module.py", "_wrapped_call_impl"),
    ("module.py", "_call_impl"),
}


def returned_by_frame(graph: GraphModule) -> set[int] | None:
    """The positions of those that the traced frame returns, in any container.

    None if the frame goes on after the graph.
    """
    if graph_break_after(graph) is not None:
        return None
    tracer, found = InstructionTranslator.current_tx().output.root_tx, set()

    def note(variable: Any) -> None:
        if type(variable) is TensorVariable:
            found.add(variable.proxy.node)

    VariableTracker.visit(note, tracer.stack[-1:], side_effects=tracer.output.side_effects)
    results: Any = graph.graph.output_node().args[0]
    return {place for place, node in enumerate(results) if node in found}


def _frames_inside_compile() -> list[FrameType]:
    """From the outermost one that does any work, to that of this function's caller's caller."""
    frames, frame = list[FrameType](), sys._getframe(2)
    while frame.f_code.co_name != "compile_wrapper":
        frames.append(frame)
        if frame.f_back is None:
            return []
        frame = frame.f_back
    while frames and _place(frames[-1]) in _HANDING_ON:
        frames.pop()
    return frames[::-1]


def _place(frame: FrameType) -> tuple[str, str]:
    module = str(frame.f_globals.get("__name__"))
    return f"{module.rpartition('.')[2]}.py" * module.startswith("torch."), frame.f_code.co_name


def traces_the_outermost() -> bool:
    """Under `torch.compile`: whether Dynamo is tracing the very function that it was given."""
    frames = _frames_inside_compile()
    return bool(frames) and _place(frames[0]) == ("convert_frame.py", "__call__")


def runs_in_the_outermost() -> bool:
    """The same for a graph's function, which calls this. Dynamo reuses a trace wherever it fits."""
    frames = _frames_inside_compile()
    return sum(_place(frame)[0] != "eval_frame.py" for frame in frames) == 2
