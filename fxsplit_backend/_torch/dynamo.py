"""Dynamo and AOTAutograd: what is known only while they trace."""

import contextlib
import inspect
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

_SPARED = "<twin>"


def through_aot_autograd(
    graph: GraphModule, inputs: Sequence[Any], compiler: Callable[[GraphModule, str], Any]
) -> Callable[..., Any]:
    """Have `compiler(graph, kind)` compile each functional ATen graph that `graph` becomes."""

    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    subclassed = any(isinstance(x, torch.Tensor) and type(x) not in plain for x in inputs)

    def for_kind(kind: str) -> Callable[..., Any]:
        def compile_aten(aten_graph: GraphModule, _inputs: Sequence[Any]) -> Any:
            with _tracing():  # A backward graph comes later, in the middle of `backward()`.
                run = compiler(aten_graph, kind)
            return _on_plain_tensors(run) if subclassed else run

        return compile_aten

    with _tracing():  # Dynamo does this itself from torch 2.13 on.
        return aot_autograd(
            inference_compiler=for_kind("inference"),
            fw_compiler=for_kind("forward"),
            bw_compiler=for_kind("backward"),
            partition_fn=min_cut_rematerialization_partition,
        )(graph, inputs)


def _on_plain_tensors(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """A subclass's overrides are already in the graph, and the first call's mode rejects it."""

    def run_plainly(args: list[Any]) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunctionSubclass():
            return run(args)

    return boxed(run_plainly)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd that `function` takes one list of arguments, as `make_boxed_func` does."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def weight_positions() -> set[int]:
    """The inputs of the graph being compiled that are module state which it only reads."""
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    mutated = {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
    return set(metadata.static_input_indices) - mutated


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


def spare_one_recompile() -> None:
    """Have one of the earlier graphs of the frame being compiled not count towards its limit."""
    code = InstructionTranslator.current_tx().output.root_tx.f_code
    for entry in _debug_get_cache_entry_list(code):
        # An entry counts only for frames that hold the objects it names. Its guards are unaffected.
        if _SPARED not in (named := entry.guard_manager.id_matched_objs):
            entry.guard_manager.id_matched_objs = {**named, _SPARED: weakref.ref(code)}
            return


def size_assumptions() -> str:
    """What has been assumed so far about the symbolic sizes of the graph being compiled."""
    shapes = getattr(TracingContext.get().fake_mode, "shape_env", None)
    return "" if shapes is None else str(([g.expr for g in shapes.guards], shapes.var_to_range))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Makes it safe to trace and compile in the middle of a call.

    AOTAutograd runs a graph's first call under a dispatch mode that no tracer can work beneath.
    """
    with _tracing(), _disable_current_modes():
        yield


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Tracing in one thread breaks tracing in another, and is taken for a mistake by every compiled
    function that runs meanwhile unless `is_compiling()` holds."""
    with compile_lock, _as_compiling():
        yield


def _as_compiling() -> contextlib.AbstractContextManager[Any]:
    if hasattr(torch.compiler, "_compile_session_context"):
        return torch.compiler._compile_session_context()
    return mock.patch.object(torch.compiler, "_is_compiling_flag", True)  # Up to torch 2.12.


def _unlock_in_child() -> None:
    """The thread that was compiling does not exist in a forked child."""
    if compile_lock.acquire(blocking=False):
        compile_lock.release()
    else:
        compile_lock._at_fork_reinit()  # type: ignore[attr-defined]
        torch.compiler._is_compiling_flag = False  # From torch 2.16 on, each thread has its own.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
