"""Notes what traced code does with its tensors, beyond what Dynamo's graph shows."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import compare_op_handlers as handlers
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

#: Attributes of Dynamo's state of one trace.
_USES, _VERDICT = "fxsplit_uses", "fxsplit_verdict"


class Uses(NamedTuple):
    """Its paths are as in "L['args'][0]".

    `inputs` has the path of each placeholder. `asked` has the nodes on which a noted method was
    called, or that were compared with `is`, where the answer may have become a constant. `kept`
    has the paths of the objects that the code returns, stores or sets attributes of.
    """

    inputs: dict[Node, str]
    asked: set[Node]
    kept: set[str]


@contextlib.contextmanager
def judging_uses(
    is_noted: Callable[[str], Any], judge: Callable[[Graph, Uses], dict[Any, int]]
) -> Iterator[None]:
    """Each trace inside keeps what `judge` makes of its graph, while that has its dead nodes."""
    call, load = TensorVariable.call_method, PyCodegen.__call__
    prune = OutputGraph.remove_unused_graphargs

    def uses_of(output: Any) -> Uses:
        return vars(output).setdefault(_USES, Uses({}, set(), set()))

    def call_method(tensor: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if is_noted(name):
            uses_of(tx.output).asked.add(tensor.as_proxy().node)
        return call(tensor, tx, name, *args, **kwargs)

    def comparing(usual: Callable[..., Any], tx: Any, operands: Any, *rest: Any) -> Any:
        # Asking for a value's type has Dynamo guard it, which `x is None` must not.
        has_a_constant = any(type(each) is ConstantVariable for each in operands)
        if not has_a_constant and all(isinstance(each, TensorVariable) for each in operands):
            uses_of(tx.output).asked.update(each.as_proxy().node for each in operands)
        return usual(tx, operands, *rest)

    by_identity = {op: functools.partial(comparing, handlers[op]) for op in ("is", "is not")}

    def load_value(codegen: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, VariableTracker) and value.source is not None:
            uses_of(codegen.tx.output).kept.add(_path_of(value.source))
        return load(codegen, value, *args, **kwargs)

    def judge_and_prune(output: Any) -> None:
        uses, graph = vars(output).pop(_USES, None) or Uses({}, set(), set()), output.graph
        if _VERDICT not in vars(output) and graph.find_nodes(op="output"):
            changed = output.side_effects.store_attr_mutations
            uses.kept.update(_path_of(each.source) for each in changed)
            for node in graph.find_nodes(op="placeholder"):
                uses.inputs[node] = _path_of(getattr(node.meta.get("grapharg"), "source", None))
            vars(output)[_VERDICT] = judge(graph, uses)
        prune(output)

    with (
        mock.patch.object(TensorVariable, "call_method", call_method),
        mock.patch.dict(handlers, by_identity),
        mock.patch.object(PyCodegen, "__call__", load_value),
        mock.patch.object(OutputGraph, "remove_unused_graphargs", judge_and_prune),
    ):
        yield


def _path_of(source: Any) -> str:
    """Some sources, such as those of objects that the code has made, have none."""
    try:
        return "" if source is None else str(source.name)
    except NotImplementedError:
        return ""


def verdict_of(output: Any) -> dict[Any, int]:
    """What `judging_uses` has kept of a trace. It is empty for one with no graph."""
    return vars(output).get(_VERDICT, {})


def is_written(value: torch.Tensor) -> bool:
    """Whether the trace has written to this fake tensor, or to a view of its memory."""
    return value.is_inference() or value._version > 0


def may_share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of fake tensors."""
    are_plain = all(type(t) is FakeTensor and t.layout is torch.strided for t in (one, other))
    return not are_plain or torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]
