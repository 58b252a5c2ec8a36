"""FX graphs that did not come from Dynamo: their calling conventions, metadata and events."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._logging import trace_structured
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.graph import _PyTreeCodeGen
from torch.fx.passes.shape_prop import _extract_tensor_metadata as tensor_metadata
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "DeferredModule",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "adopt_calling_convention",
    "bind_placeholders",
    "checks_inputs",
    "copy_node",
    "tensor_metadata",
    "trace_artifact",
]


class DeferredModule(GraphModule):
    """Generates its code when it is first called, which an acc piece seldom is."""

    def recompile(self) -> Any:
        type(self).forward = DeferredModule._generate_and_call  # Each has a class of its own.

    def _generate_and_call(self, *args: Any) -> Any:
        GraphModule.recompile(self)
        return self.forward(*args)

    @property
    def code(self) -> str:
        return str(GraphModule.recompile(self).src)


def copy_node(graph: Graph, node: Node, copy_of: Callable[[Node], Any]) -> Node:
    """As `graph.node_copy`, most of whose time goes to checking arguments that were checked."""
    arguments = map_arg((node.args, node.kwargs), copy_of)
    copy = graph.create_node(node.op, node.target, name=node.name, type_expr=node.type)
    copy._update_args_kwargs(*arguments)
    copy.meta = dict(node.meta)
    return copy


def adopt_calling_convention(graph: Graph, source: Graph) -> None:
    """An exported graph unpacks nested inputs and packs its outputs outside its nodes."""
    graph.set_codegen(source._codegen)


def bind_placeholders(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The value of each placeholder in a call. Raises as the call would for wrong arguments."""
    stub = Graph()
    stub.output([stub.node_copy(node) for node in graph.find_nodes(op="placeholder")])
    codegen = graph._codegen
    if isinstance(codegen, _PyTreeCodeGen):
        codegen = _PyTreeCodeGen(codegen.pytree_info._replace(out_spec=None))
    stub.set_codegen(codegen)
    return list(GraphModule({}, stub).forward(*args, **kwargs))


def checks_inputs(node: Node) -> bool:
    """Whether this is the check of input shapes that `ExportedProgram.module()` puts first."""
    return node.op == "call_module" and node.target == "_guards_fn"


def trace_artifact(name: str, content: Callable[[], Any]) -> None:
    """Write a JSON artifact to the log that TORCH_TRACE names. Without one it costs nothing."""
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": name, "encoding": "json"},
        payload_fn=lambda: json.dumps(content()),
        expect_trace_id=False,
    )
