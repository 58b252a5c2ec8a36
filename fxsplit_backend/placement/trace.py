"""A model as one functional ATen graph, traced on fake tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node, traceback

from fxsplit_backend._torch.export import functional_export
from fxsplit_backend.graph.origin import module_path
from fxsplit_backend.graph.values import is_call, is_tensor, value_of
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.packing import Call, Packing, unpack
from fxsplit_backend.placement.skeleton import Skeleton

_ORIGIN = "fxsplit_origin"


@dataclass(frozen=True, eq=False)
class Trace:
    """`weights` names each placeholder that is not one of `inputs`.

    `constants` holds those weights that the model makes as it runs, and `mutated` names the
    inputs and buffers that it writes.
    """

    graph: GraphModule
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    weights: dict[Node, str]
    constants: dict[str, Tensor]
    mutated: list[str]
    results: Packing

    def check_runnable(self) -> None:
        """Raises PlacementError if no pipeline could give eager's results."""
        if self.mutated:
            raise PlacementError(
                f"the model writes to {self.mutated[0]}, which a stage cannot do for it. If it is "
                "in training mode, call eval() before place()"
            )
        if not self.inputs:
            raise PlacementError("the model takes no tensor")
        if not all(map(has_fixed_shape, self.outputs)):
            raise PlacementError("the shape of the model's result depends on the data")


def has_fixed_shape(node: Node) -> bool:
    return is_tensor(node) and all(isinstance(size, int) for size in value_of(node).shape)


def name_of(node: Node) -> str:
    """The nodes of a model that is itself an FX graph keep that graph's names."""
    origin = node.meta.get("custom", {}).get(_ORIGIN)
    return str(origin[0]) if origin else node.name


def module_of(node: Node) -> str:
    origin = node.meta.get("custom", {}).get(_ORIGIN)
    return str(origin[1]) if origin else _unwrapped(module_path(node) or "")


def trace(skeleton: Skeleton, call: Call) -> Trace:
    flat = _Flat(skeleton.module, call.packing)
    try:
        with traceback.preserve_node_meta():
            program = functional_export(flat, [skeleton.fake(shape) for shape in call.shapes])
    except Exception as error:  # The model's own code runs here, and may raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise PlacementError(
            f"torch.export cannot trace {skeleton.name} as one graph on ({call}): "
            f"{type(error).__name__}: {cause}"
        ) from error

    graph, specs = program.graph, program.graph_signature
    inputs, weights, constants = [], {}, {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            weights[node] = skeleton.first_name[_unwrapped(str(spec.target))]
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            weights[node] = node.name
            constants[node.name] = program.constants[spec.target]
        else:
            raise PlacementError(f"{skeleton.name} uses {node.name}, which is not a tensor")
    outputs, mutated = [], []
    for node, result in zip(graph.output_node().args[0], specs.output_specs, strict=True):
        if result.kind == OutputKind.USER_OUTPUT:
            outputs.append(node)
        elif result.kind == OutputKind.USER_INPUT_MUTATION:
            mutated.append("an input")
        else:
            mutated.append(_unwrapped(str(result.target)))
    nodes = _without_dead(filter(is_call, graph.nodes), graph.output_node())
    return Trace(
        program.graph_module, nodes, inputs, outputs, weights, constants, mutated, flat.results()
    )


def _without_dead(nodes: Iterable[Node], output: Node) -> list[Node]:
    """Export's checks of dtype and device go too: a stage may run on another device."""
    live = {output: None}
    for node in reversed(list(nodes)):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            continue
        if any(user in live for user in node.users) or node.is_impure(impure_random=False):
            live[node] = None
    return list(live)[:0:-1]


def _unwrapped(path: str) -> str:
    return path.partition(".")[2]


class _Flat(nn.Module):
    """Tensors in and tensors out."""

    def __init__(self, model: nn.Module, arguments: Packing) -> None:
        super().__init__()
        self.model = model
        self.arguments = arguments.fill
        seen: dict[None, Packing] = {}  # Out of reach of export, which restores attributes.
        self.returned = lambda packing: seen.update({None: packing})
        self.results = lambda: seen[None]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.arguments(tensors)
        if isinstance(self.model, GraphModule):
            bound = signature(self.model.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            result = _Naming(self.model).run(*bound.args)
        else:
            result = self.model(*args, **kwargs)
        outputs, packing = unpack(result)
        if not outputs:
            raise PlacementError("the model returns no tensor")
        self.returned(packing)
        return tuple(outputs)


class _Naming(Interpreter):
    """Marks the ATen nodes that each node of an FX graph is traced into."""

    def run_node(self, node: Node) -> Any:
        if not is_call(node):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with traceback.annotate({_ORIGIN: (node.name, module_path(node) or "")}):
            return getattr(self, node.op)(node.target, args, kwargs)
