"""Notes what Dynamo goes by in a trace: its guards, and the functions that it inlines."""

import contextlib
import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodDescriptorType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import convert_frame, guards
from torch._dynamo.output_graph import OutputGraphCommon
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import functions
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Guard as DynamosGuard

from fxsplit_backend._torch.guards import SETTINGS, Guard, GuardSet
from fxsplit_backend._torch.sources import Source
from fxsplit_backend._torch.uses import verdict_of

_CONSTANTS = (bool, int, float, str, type(None))


@dataclass
class Recording:
    """What Dynamo went by in one trace.

    `constants` are as the tracer read them, which another thread may have changed since.
    `environment` names the variables that it looked up, since it has no guard on one that is unset.
    `added` names the globals that it put beside the frame's own. `assumed` has each call of a
    function under `assume_constant_result`, with its result.
    """

    guards: GuardSet | None = None
    inlined: dict[FunctionType, CodeType] = field(default_factory=dict)
    constants: dict[Source, Any] = field(default_factory=dict)
    environment: set[str] = field(default_factory=set)
    added: frozenset[str] = frozenset()
    assumed: list[tuple[functools.partial[Any], Any]] = field(default_factory=list)


@contextlib.contextmanager
def recording(traced: CodeType) -> Iterator[Recording]:
    """Goes round one trace of this code, under Dynamo's lock. The manager that Dynamo returns for
    it has only the guards on sizes, so it must never serve."""
    usual_manager, assume = (
        convert_frame.CheckFunctionManager,
        functions.invoke_and_store_as_constant,
    )
    final, attempts = Recording(), defaultdict[Any, Recording](Recording)
    inline, wrap = InliningInstructionTranslator.build_inline_tracer, VariableBuilder.__call__

    def of(output: Any) -> Recording:
        return attempts[output.tracing_context]

    def inlining(parent: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(real := _function_of(function), FunctionType):
            of(parent.output).inlined.setdefault(real, real.__code__)
            if real is type(os.environ).__getitem__ and args[0][1].is_python_constant():
                of(parent.output).environment.add(args[0][1].as_python_constant())
        return inline(parent, function, *args, **kwargs)

    def wrapping(builder: Any, value: Any) -> Any:
        if type(value) in _CONSTANTS:
            of(builder.tx.output).constants.setdefault(builder.source, value)
        elif type(value) is MethodDescriptorType:  # Dynamo leaves `Tensor.sum` unguarded.
            builder.install_guards(guards.GuardBuilder.ID_MATCH)
        return wrap(builder, value)

    def assuming(tracer: Any, function: Any, *rest: Any) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(function, *args, **kwargs)
            final.assumed.append((call, result := call()))
            return result

        return assume(tracer, noted, *rest)

    def manager_for(code: CodeType, output: Any, *args: Any, **kwargs: Any) -> Any:
        if code is not traced:  # A function that runs while tracing may be compiled itself.
            return usual_manager(code, output, *args, **kwargs)
        final.environment = of(output).environment
        final.guards, manager = _take_guards(code, output)
        final.inlined, final.constants = of(output).inlined, of(output).constants
        final.added = frozenset({*output.installed_globals, *output.import_sources})
        return manager

    with (
        torch._dynamo.config.patch(SETTINGS),
        mock.patch.object(convert_frame, "CheckFunctionManager", manager_for),
        mock.patch.object(VariableBuilder, "__call__", wrapping),
        mock.patch.object(functions, "invoke_and_store_as_constant", assuming),
        mock.patch.object(
            InliningInstructionTranslator, "build_inline_tracer", staticmethod(inlining)
        ),
    ):
        try:
            yield final
        finally:
            attempts.clear()


def _function_of(variable: Any) -> Any:
    """None for one that the traced code has defined, whose code is a constant of another's."""
    fields = vars(variable)
    inner = fields.get("vt", fields.get("im_func"))  # A generator's; from torch 2.16, a method's.
    return fields.get("fn") if inner is None else _function_of(inner)


class _SizesOnly(guards.CheckFunctionManager):
    """Dynamo keeps the code of the guards on sizes only if it is asked to save the guards."""

    def serialize_guards(self, *_args: Any, **_kwargs: Any) -> bytes:
        return b""


def _take_guards(code: CodeType, output: Any) -> tuple[GuardSet, Any]:
    state, found = output.dump_guards_state(), sorted(output.guards, key=DynamosGuard.sort_key)
    sizes = [guard for guard in found if guard.create_fn is guards.GuardBuilder.SHAPE_ENV]
    sizes_alone = dataclasses.replace(state, _guards=sizes, skip_guards_check=True)
    common = OutputGraphCommon(sizes_alone, shape_env=output.shape_env)
    manager = _SizesOnly(code, common, save_guards=True)
    layouts = {
        source: {part: tuple(guards.convert_to_concrete_values(layout[part])) for part in layout}
        for source, layout in state.input_source_to_sizes_strides.items()
    }
    bare = dataclasses.replace(
        state,
        local_scope={},
        global_scope={},
        torch_function_mode_stack=[],
        input_source_to_sizes_strides=layouts,
        global_state_guard=None,
        _guards=[],
        skip_guards_check=True,
    )
    global_state = state.global_state_guard.__getstate__()
    shapes = manager.shape_code_parts
    return GuardSet([*map(_plain, found)], bare, shapes, global_state, verdict_of(output)), manager


def _plain(guard: DynamosGuard) -> Guard:
    """A tensor's guard has the tensor as its `value`, which the source gives too."""
    function: Any = guard.create_fn
    if not isinstance(function, functools.partial) or function.args:
        return Guard(function, guard.originating_source, {})
    options = dict(function.keywords)
    if function.func in (guards.GuardBuilder.TENSOR_MATCH, guards.GuardBuilder.NOT_NONE_MATCH):
        options.pop("value", None)
    return Guard(function.func, guard.originating_source, options)
