"""Dynamo and AOTAutograd: what is known only while they trace."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch._dynamo.convert_frame import _clear_fake_mode_weakrefs
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule

from fxsplit_backend._torch.shared_sizes import arithmetic_once
from fxsplit_backend._torch.tracing import tracing, without_modes


def through_aot_autograd(
    graph: GraphModule,
    inputs: Sequence[Any],
    compiler: Callable[[GraphModule, str], Any],
    decompositions: dict[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Have `compiler(graph, kind)` compile each functional ATen graph that `graph` becomes."""
    # These take half a second to import, which a process that traces nothing is spared.
    from functorch.compile import min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    subclassed = _has_subclasses(inputs)

    def for_kind(kind: str) -> Callable[..., Any]:
        def compile_aten(aten_graph: GraphModule, _inputs: Sequence[Any]) -> Any:
            with tracing():  # A backward graph comes later, in the middle of `backward()`.
                run = compiler(aten_graph, kind)
            return _on_plain_tensors(run) if subclassed else run

        return compile_aten

    # A backward graph could come to read its sizes off the forward graph's activations.
    arithmetic = contextlib.nullcontext() if torch.is_grad_enabled() else arithmetic_once()
    # Dynamo does the first itself from torch 2.13 on.
    with tracing(), arithmetic, _forgetting_tensors_on_error():
        return aot_autograd(
            inference_compiler=for_kind("inference"),
            fw_compiler=for_kind("forward"),
            bw_compiler=for_kind("backward"),
            decompositions=decompositions or None,
            partition_fn=min_cut_rematerialization_partition,
        )(graph, inputs)


@contextlib.contextmanager
def _forgetting_tensors_on_error() -> Iterator[None]:
    """Dynamo drops its weak references to the weights when a trace ends, but not when it starts
    again. Until the garbage is collected, `torch.utils.swap_tensors` would refuse those weights."""
    try:
        yield
    except Exception:
        with contextlib.suppress(AttributeError):  # The backend was called with no trace under way.
            output = InstructionTranslator.current_tx().output
            output.tracing_context.tensor_to_context.clear()
            _clear_fake_mode_weakrefs(output.tracing_context.fake_mode)
            _clear_fake_mode_weakrefs(output._old_fake_mode)
        raise


def _has_subclasses(inputs: Sequence[Any]) -> bool:
    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return any(isinstance(x, torch.Tensor) and type(x) not in plain for x in inputs)


def _on_plain_tensors(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """A subclass's overrides are already in the graph, and the first call's mode rejects it."""

    def run_plainly(args: list[Any]) -> Any:
        with without_modes(), torch._C.DisableTorchFunctionSubclass():
            return run(args)

    return boxed(run_plainly)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd that `function` takes one list of arguments, as `make_boxed_func` does."""
    marked = functools.partial(function)  # torch's wrappers copy its attributes, and keep them.
    marked._boxed_call = True  # type: ignore[attr-defined]
    return marked


def weight_positions() -> set[int]:
    """The inputs of the graph being compiled that are module state which it only reads."""
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    mutated = {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
    return set(metadata.static_input_indices) - mutated


@dataclass(frozen=True)
class Convention:
    """What AOTAutograd does around an inference graph, where that is simple enough to store.

    The first results are copied into the arguments at `written`. `returned` gives, for a result
    that is an argument itself, that one's position. The graph leaves `grad_mode` set.

    `by_rows` is ours. It has each of the first results that holds only some rows, with their axis.
    The graph's last results are their indices.
    """

    written: tuple[int, ...]
    returned: tuple[tuple[int, int], ...]
    grad_mode: bool | None
    is_plain: bool
    by_rows: tuple[tuple[int, int], ...] = ()

    def writing_rows(self, run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """Has the results that AOTAutograd expects. Copying a tensor onto itself costs nothing."""

        def call(args: list[Any]) -> Any:
            results = list(run(list(args)))
            for place, axis in reversed(self.by_rows):
                whole = args[self.written[place]]
                results[place] = whole.index_copy_(axis, results.pop(), results[place])
            return results

        return call if self.by_rows else run

    def around(self, graph: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        run = self.writing_rows(graph)

        def call(args: list[Any]) -> Any:
            with torch.no_grad(), torch._C._DisableAutocast():
                results = list(run(list(args)))
                for position in self.written:
                    args[position].copy_(results.pop(0))
            for index, position in self.returned:
                results[index] = args[position]
            if self.grad_mode is not None:
                torch.set_grad_enabled(self.grad_mode)
            return results

        def plain(args: list[Any]) -> Any:
            # AOTAutograd turns these modes off while it compiles, so only a call shows them.
            is_in_a_mode = torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()
            return call(args) if is_in_a_mode else run(args)

        return plain if self.is_plain else call


def convention(aten: GraphModule, inputs: Sequence[Any]) -> Convention | None:
    """Of the inference graph being compiled. `inputs` are those of Dynamo's graph."""
    facts = TracingContext.get().fw_metadata
    assert facts is not None
    written, outputs = tuple(facts.mutated_inp_runtime_indices), facts.output_info
    aliases = {i: o for i, o in enumerate(outputs) if o.output_type.name.endswith("_input")}
    returned = {i: o.base_idx for i, o in aliases.items() if o.output_type.name == "is_input"}
    if (
        _has_subclasses(inputs)
        or len(aten.graph.find_nodes(op="placeholder")) != len(inputs)
        or len(aten.graph.output_node().args[0]) != len(written) + len(outputs)  # type: ignore[arg-type]
        or any(info.mutates_metadata for info in facts.input_info)
        or any(o.base_idx in written and i not in returned for i, o in aliases.items())
    ):
        return None
    grad_mode = facts.grad_enabled_mutation
    is_plain = not (written or returned) and grad_mode is None
    return Convention(written, tuple(returned.items()), grad_mode, is_plain)  # type: ignore[arg-type]


def graph_break_after(graph: GraphModule) -> Any:
    """Dynamo's record (`reason`, `user_stack`) of the break that ends this graph, or None."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    return reason if reason is not None and reason.graph_break else None


def running_modules() -> tuple[torch.nn.Module | None, list[torch.nn.Module]]:
    """The module given to torch.compile, if any, and those that the traced frame runs inside."""
    try:
        owners = [InstructionTranslator.current_tx().output.root_tx.f_locals.get("self")]
    except AttributeError:  # The backend was called directly, with no trace under way.
        return None, []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        if frame.f_code.co_name == "_call_impl":
            owners.append(frame.f_locals.get("self"))
        frame = frame.f_back
    compiled = frame.f_locals.get("fn") if frame is not None else None
    root = getattr(compiled, "__self__", None)
    if root is None and compiled is not None:
        root = inspect.unwrap(compiled, stop=lambda found: isinstance(found, torch.nn.Module))
    found = dict.fromkeys(m for m in (root, *reversed(owners)) if isinstance(m, torch.nn.Module))
    return (root if isinstance(root, torch.nn.Module) else None), list(found)


def outermost_module(path: str) -> torch.nn.Module | None:
    """The first module along a path of Dynamo's, such as "L['models'][0].head", in the frame."""
    steps = re.search(r"\b([LG])((?:\['[^']*'\]|\[\d+\]|\.\w+)*)", path)
    if steps is None:
        return None
    try:
        output = InstructionTranslator.current_tx().output
        found: Any = output.local_scope if steps[1] == "L" else output.global_scope
        for key, index, name in re.findall(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)", steps[2]):
            found = getattr(found, name) if name else found[int(index) if index else key]
            if isinstance(found, torch.nn.Module):
                return found
    except (AttributeError, LookupError, TypeError):
        pass  # A module made inside the frame has no path.
    return None


def compile_context() -> object | None:
    """What stands for the call of `torch.compile` whose function is being traced."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


def size_assumptions() -> str:
    """What has been assumed so far about the symbolic sizes of the graph being compiled."""
    shapes = getattr(TracingContext.get().fake_mode, "shape_env", None)
    return "" if shapes is None else str(([g.expr for g in shapes.guards], shapes.var_to_range))
