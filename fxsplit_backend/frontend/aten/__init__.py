"""Takes a Dynamo graph through AOTAutograd, and keeps what is known only while Dynamo traces."""

import dataclasses
import inspect
import itertools
import os
import re
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch.fx import GraphModule, Node
from torch.nn import Module

from fxsplit_backend import _torch
from fxsplit_backend._torch import fx
from fxsplit_backend._torch.dynamo import Convention, convention
from fxsplit_backend._torch.strides import drop_stride_guards
from fxsplit_backend.errors import warn
from fxsplit_backend.frontend.aten import quantized
from fxsplit_backend.frontend.aten.deduplicate import compile_once
from fxsplit_backend.frontend.aten.regions import inline_regions
from fxsplit_backend.frontend.aten.rows import return_rows
from fxsplit_backend.graph.modules import module_matches, warn_of_unmatched
from fxsplit_backend.graph.origin import Source, modules_of
from fxsplit_backend.graph.values import (
    SAVED,
    WEIGHT,
    all_nodes,
    has_fixed_layout,
    is_call,
    is_tensor,
    is_view,
    value_of,
)
from fxsplit_backend.kv_cache.nodes import mark_caches
from fxsplit_backend.options import Options

GraphKind = Literal["inference", "forward", "backward"]


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    source: Source | None


@dataclass(frozen=True, eq=False)
class CapturedGraph:
    """One functional ATen graph, and its options. `graph_break` is what ends it.

    One without a `convention` cannot be stored.
    """

    graph: GraphModule
    kind: GraphKind
    options: Options
    graph_break: GraphBreak | None
    convention: Convention | None = None


def for_each_aten_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    compiler: Callable[[CapturedGraph], Callable[[list[Any]], Any]],
    on_inference: Callable[[Any], None] = lambda compiled: None,
) -> Callable[..., Any]:
    """`compiler` returns a function of one list of arguments, which it may empty.

    `on_inference` is given the one that will serve an inference graph.
    """
    root, enclosing = _torch.running_modules()
    modules = _name_modules(graph, enclosing)
    _give_source_lines(graph)
    graph_break = _graph_break(graph)
    _check_exclusions(graph, root, options, last=graph_break is None)
    if enclosing:
        _check_eager_quantization(enclosing[0])
    decompositions = quantized.decompositions_for(graph)
    takes_gradient = any(
        isinstance(x, torch.Tensor) and x.requires_grad and not isinstance(x, torch.nn.Parameter)
        for x in inputs
    )
    lasting: set[str] = set()

    def compile_aten(aten: GraphModule, kind: str) -> Any:
        inline_regions(aten)
        if decompositions:
            quantized.without_float64_scales(aten)
        _inherit_source_lines(aten)
        if options.operator_support is not None:
            _describe_as_shape_prop_does(aten)
        if kind == "inference":
            placeholders = aten.graph.find_nodes(op="placeholder")
            for position in _torch.weight_positions():
                if has_fixed_layout(placeholders[position]):
                    placeholders[position].meta[WEIGHT] = True
            if (caches := mark_caches(aten.graph)) and len(placeholders) == len(inputs):
                drop_stride_guards(graph, caches)
        elif kind == "backward":
            for node in aten.graph.find_nodes(op="placeholder"):
                node.meta = {**node.meta, SAVED: node.name not in lasting}
        else:
            lasting.update(_inputs_and_their_views(aten))
            if not takes_gradient:
                _check_grad_mode(modules)
        ending = None if kind == "backward" else graph_break
        captured = CapturedGraph(aten, cast(GraphKind, kind), options, ending)
        if kind != "inference":
            return _torch.boxed(compiler(captured))
        if (calling := convention(aten, inputs)) is not None:
            calling = dataclasses.replace(calling, by_rows=return_rows(aten, calling.written))
        captured = dataclasses.replace(captured, convention=calling)
        on_inference(compiled := compile_once(aten, lambda: compiler(captured)))
        return _torch.boxed(calling.writing_rows(compiled) if calling else compiled)

    return _torch.through_aot_autograd(graph, inputs, compile_aten, decompositions)


def _inputs_and_their_views(graph: GraphModule) -> set[str]:
    """By name, which is all that a backward graph has in common with its forward graph."""
    found: set[str] = set()
    for node in graph.graph.nodes:
        if node.op == "placeholder" or (is_view(node) and node.all_input_nodes[0].name in found):
            found.add(node.name)
    return found


def _describe_as_shape_prop_does(graph: GraphModule) -> None:
    """torch's `OperatorSupport` reads the dtypes of arguments from these two keys."""
    for node in graph.graph.nodes:
        node.meta.setdefault("type", type(value_of(node)))
        if is_tensor(node) and "tensor_meta" not in node.meta:
            node.meta["tensor_meta"] = fx.tensor_metadata(value_of(node), include_contiguity=False)


def _graph_break(graph: GraphModule) -> GraphBreak | None:
    found = _torch.graph_break_after(graph)
    if found is None:
        return None
    frame = found.user_stack[-1] if found.user_stack else None
    source = None if frame is None else Source(frame.filename, frame.lineno, frame.line or "")
    return GraphBreak(found.reason, source)


def _name_modules(graph: GraphModule, enclosing: list[Module]) -> list[Module]:
    """Give each node's modules their paths from the outermost one. Returns the modules in use.

    Dynamo's paths start at the traced frame, and leave out the modules around that frame.
    """
    paths = {id(m): path for path, m in enclosing[0].named_modules()} if enclosing else {}
    around = {str(id(m)): (paths.get(id(m), ""), type(m)) for m in enclosing}
    used = dict.fromkeys(enclosing)
    renamed: dict[str, str] = {}
    by_id = {str(id(m)): m for outer in enclosing[:1] for m in outer.modules()}
    for node in all_nodes(graph):
        stack = dict(around)
        for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
            if path not in renamed:
                number = key.partition("@")[0]  # Dynamo's key is the module's id, and its call.
                if number not in by_id and (outer := _torch.outermost_module(path)) is not None:
                    by_id.update((str(id(m)), m) for m in outer.modules())
                module = by_id.get(number)
                renamed[path] = paths.get(id(module), _dotted(path))
                if module is not None:
                    used[module] = None
            stack[key] = (renamed[path], kind)
        if stack:
            node.meta["nn_module_stack"] = stack
    return list(used)


def _give_source_lines(graph: GraphModule) -> None:
    """Dynamo leaves out torch.nn's frames, which for a bare `nn.Sequential` are all there are."""
    for node in all_nodes(graph):
        if is_call(node) and not node.stack_trace:
            node.stack_trace = "".join(traceback.format_list(_frames_for(node)[-1:]))


def _frames_for(node: Node) -> list[traceback.FrameSummary]:
    """The `forward` of each module that the node ran inside, or else the callers of torch."""
    forwards = [inspect.unwrap(getattr(kind, "forward", id)) for _, kind in modules_of(node)]
    if codes := [f.__code__ for f in forwards if hasattr(f, "__code__")]:
        return [traceback.FrameSummary(c.co_filename, c.co_firstlineno, c.co_name) for c in codes]
    stack = traceback.extract_stack()
    packages = Path(torch.__file__).parent, Path(__file__).parents[2]
    ours = tuple(f"{package}{os.sep}" for package in packages)
    return list(itertools.takewhile(lambda frame: not frame.filename.startswith(ours), stack))


def _inherit_source_lines(graph: GraphModule) -> None:
    """A node that AOTAutograd added goes by the line of its input, or else that of its user."""
    calls = list(filter(is_call, graph.graph.nodes))
    neighbours = [(n, n.all_input_nodes) for n in calls] + [(n, n.users) for n in calls[::-1]]
    for node, others in neighbours:
        if not node.stack_trace:
            node.stack_trace = next((n.stack_trace for n in others if n.stack_trace), None)


def _dotted(path: str) -> str:
    """ "L['model']._modules['layers'][0]" becomes "model.layers.0"; a leading "self" is dropped."""
    words = re.findall(r"\w+", path)
    words = [w for w in words[words[:1] in (["L"], ["G"]) :] if w != "_modules"]
    return ".".join(words[words[:1] == ["self"] :])


_EAGER_QUANTIZED = re.compile(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference)")

#: For each `exclude_modules`, the entries that need no warning: they matched, or have had one.
_settled: dict[tuple[str | type, ...], set[str | type]] = {}
_warned_of: weakref.WeakKeyDictionary[Module, set[object]] = weakref.WeakKeyDictionary()


def _check_exclusions(
    graph: GraphModule, root: Module | None, options: Options, *, last: bool
) -> None:
    """A compiled module shows all its paths at once; a function, only graph by graph."""
    patterns = options.exclude_modules
    if not patterns:
        return
    known = {module for node in all_nodes(graph) for module in modules_of(node)}
    if root is not None:
        known.update((path, type(module)) for path, module in root.named_modules())
        settled: set[Any] = _warned_of.setdefault(root, set())
    else:
        settled = _settled.pop(patterns, set()) if last else _settled.setdefault(patterns, set())
    settled.update(p for p in patterns if any(module_matches(p, *module) for module in known))
    for pattern in patterns:
        if pattern not in settled and (last or root is not None):
            settled.add(pattern)
            warn_of_unmatched(pattern, known)


def _check_eager_quantization(model: Module) -> None:
    warned = _warned_of.setdefault(model, set())
    homes = (type(module).__module__ for module in model.modules())
    if _check_eager_quantization not in warned and any(map(_EAGER_QUANTIZED.match, homes)):
        warned.add(_check_eager_quantization)
        warn(
            f"{type(model).__name__} has layers from torch.ao.quantization, which Dynamo "
            "cannot trace, so it is likely to be slower than in eager. Compile the float model "
            "with precision='int8' instead, or quantize it with torchao."
        )


def _check_grad_mode(modules: list[Module]) -> None:
    if not modules or any(module.training for module in modules):
        return
    warned = _warned_of.setdefault(modules[0], set())
    if _check_grad_mode not in warned:
        warned.add(_check_grad_mode)
        warn(
            f"{type(modules[0]).__name__} is in eval() but was called with gradients on, so it is "
            "compiled for training: it keeps its activations for a backward pass, its weights are "
            "not frozen, and the automatic target is Inductor, which compiles and runs more slowly "
            "than OpenVINO. To serve it, call it under torch.no_grad() or torch.inference_mode()."
        )
