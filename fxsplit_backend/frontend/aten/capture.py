"""Takes a Dynamo graph through AOTAutograd, and keeps what is known only while Dynamo traces."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend._torch import fx
from fxsplit_backend._torch.calls import Model, current_model
from fxsplit_backend._torch.dynamo import Convention, convention
from fxsplit_backend._torch.recurrent import replace_stand_ins
from fxsplit_backend._torch.strides import drop_stride_guards
from fxsplit_backend.frontend.aten import quantized
from fxsplit_backend.frontend.aten.cautions import (
    check_eager_quantization,
    check_exclusions,
    check_grad_mode,
)
from fxsplit_backend.frontend.aten.deduplicate import compile_once
from fxsplit_backend.frontend.aten.experts import stabilise_sorts
from fxsplit_backend.frontend.aten.origins import (
    give_source_lines,
    inherit_source_lines,
    name_modules,
)
from fxsplit_backend.frontend.aten.padding import zero_padding
from fxsplit_backend.frontend.aten.regions import inline_regions
from fxsplit_backend.frontend.aten.routers import sort_choices
from fxsplit_backend.frontend.aten.rows import return_rows
from fxsplit_backend.frontend.aten.scales import scales_from_inputs
from fxsplit_backend.frontend.aten.stamps import with_like_blocks_once
from fxsplit_backend.graph.origin import Source
from fxsplit_backend.graph.values import (
    SAVED,
    WEIGHT,
    has_fixed_layout,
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
    model: Model = Model()  # noqa: RUF009


def for_each_aten_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    compiler: Callable[[CapturedGraph], Callable[[list[Any]], Any]],
    on_inference: Callable[[Any], None] = lambda compiled: None,
    reuse: Callable[[], Callable[..., Any] | None] = lambda: None,
    returned: Collection[int] | None = None,
) -> Callable[..., Any]:
    """Have `compiler` compile each ATen graph that Dynamo's becomes, and return their wrapper.

    `compiler` returns a function of one list of arguments, which it may empty. `on_inference` is
    given the one that will serve an inference graph. Once Dynamo's nodes have their origins,
    `reuse` may give the result from an earlier run. With `returned`, the positions of the results
    that the outermost call returns, those are zeros where they have padding.
    """
    (root, enclosing), model = _torch.running_modules(), current_model()
    modules = name_modules(graph, enclosing)
    give_source_lines(graph)
    graph_break = _graph_break(graph)
    check_exclusions(graph, root, options, last=graph_break is None)
    if enclosing:
        check_eager_quantization(enclosing[0])
    if (earlier := reuse()) is not None:
        return earlier
    decompositions = quantized.decompositions_for(graph)
    takes_gradient = any(
        isinstance(x, torch.Tensor) and x.requires_grad and not isinstance(x, torch.nn.Parameter)
        for x in inputs
    )
    lasting: set[str] = set()

    def compile_aten(aten: GraphModule, kind: str) -> Any:
        inline_regions(aten)
        replace_stand_ins(aten)
        if kind == "inference":
            scales_from_inputs(aten)
            stabilise_sorts(aten)
            sort_choices(aten)
        if decompositions:
            quantized.without_float64_scales(aten)
        inherit_source_lines(aten)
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
                check_grad_mode(modules)
        ending = None if kind == "backward" else graph_break
        captured = CapturedGraph(aten, cast(GraphKind, kind), options, ending, model=model)
        if kind != "inference":
            return _torch.boxed(compiler(captured))
        if (calling := convention(aten, inputs)) is not None:
            if returned is not None:
                zero_padding(aten, returned, len(calling.written))
            calling = dataclasses.replace(calling, by_rows=return_rows(aten, calling.written))
        captured = dataclasses.replace(captured, convention=calling)
        on_inference(compiled := compile_once(aten, lambda: compiler(captured)))
        return _torch.boxed(calling.writing_rows(compiled) if calling else compiled)

    through = functools.partial(_torch.through_aot_autograd, graph, inputs)
    return with_like_blocks_once(graph, inputs, compile_aten, lambda c: through(c, decompositions))


def _inputs_and_their_views(graph: GraphModule) -> set[str]:
    """Their names, which are all that a backward graph has in common with its forward graph."""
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
