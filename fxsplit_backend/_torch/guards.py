"""Takes the guards of a trace from Dynamo, and has Dynamo build guard managers of them."""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._C._dynamo import guards as native
from torch._dynamo import convert_frame, guards
from torch._dynamo.output_graph import OutputGraphCommon
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd import utils as aot
from torch._guards import Guard as DynamosGuard
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _device

from fxsplit_backend._torch.sources import AttrSource, Source, Values

#: Each kind of guard that this torch has.
KINDS = frozenset(name for name in vars(guards.GuardBuilder) if name.isupper())
#: Python 3.13.0 does not tell torch of each change to an instance's dict.
HAS_DICT_VERSIONS = sys.version_info[:3] != (3, 13, 0)
dict_version: Callable[[dict[Any, Any]], int] = native.dict_version

#: These turn off the short cuts by which Dynamo overlooks a change.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "caching_precompile": False,
    # And these have the guards compiled in the way that can be repeated in another process.
    "use_lamba_guard_for_object_aliasing": False,
    "enable_cpp_symbolic_shape_guards": False,
}
_CONSTANTS = (bool, int, float, str, type(None))


class Guard(NamedTuple):
    """`function` is a method of Dynamo's `GuardBuilder`, and `options` are its keywords."""

    function: Callable[..., None]
    source: Source
    options: Mapping[str, Any]

    @property
    def kind(self) -> str:
        name = getattr(self.function, "__name__", "")
        is_dynamos = getattr(guards.GuardBuilder, name, None) is self.function
        return name if is_dynamos else repr(self.function)

    def attribute(self) -> tuple[Source, str]:
        """The owner and the name that a HASATTR guard is about."""
        if "attr" in self.options:
            return self.source, self.options["attr"]
        source: Any = self.source
        while not isinstance(source, AttrSource):  # Up to torch 2.11, which guards on the member.
            source = source.base
        return source.base, source.member

    def is_on_identity(self) -> bool:
        """Whether a TENSOR_MATCH guard asks for one very tensor."""
        return guards.match_on_id_for_tensor(DynamosGuard(self.source, self.function))


def on_identity(source: Source) -> Guard:
    return Guard(guards.GuardBuilder.ID_MATCH, source, {})


@dataclass(frozen=True)
class GuardSet:
    """All that Dynamo needs to build a trace's guards, apart from a frame that they hold for.

    `state` is its `OutputGraphGuardsState`, and `shapes` has the code of the guards on sizes.
    """

    guards: Sequence[Guard]
    state: Any
    shapes: Any
    global_state: str

    @property
    def ordered(self) -> Collection[Source]:
        """The dicts whose entries are guarded by position."""
        return self.state.guard_on_key_order

    def layout(self, source: Source) -> tuple[tuple[int | None, ...], tuple[int | None, ...]]:
        """A tensor's sizes and strides, with None for those that may change."""
        layout = self.state.input_source_to_sizes_strides[source]
        return layout["size"], layout["stride"]

    def shape_conditions(self) -> Sequence[str]:
        return self.shapes.python_code_parts.exprs

    def without(
        self, dropped: Callable[[Guard], bool], unordered: Collection[Source]
    ) -> "GuardSet":
        state = dataclasses.replace(self.state, guard_on_key_order={*self.ordered} - {*unordered})
        kept = [guard for guard in self.guards if not dropped(guard)]
        return dataclasses.replace(self, guards=kept, state=state)

    def rewritten(self, rewrite: Callable[[Any], Any], texts: Mapping[str, str] = {}) -> "GuardSet":
        """`rewrite` changes a source, and `texts` are replaced in the guards on sizes."""

        def in_fields(relation: Any) -> Any:
            fields = vars(relation).items()
            parts = {k: [*map(rewrite, v)] if type(v) is list else rewrite(v) for k, v in fields}
            return type(relation)(**parts)

        def in_text(text: str) -> str:
            return functools.reduce(lambda text, pair: text.replace(*pair), texts.items(), text)

        sizes = self.state.input_source_to_sizes_strides
        state = dataclasses.replace(
            self.state,
            guard_on_key_order=set(map(rewrite, self.ordered)),
            input_source_to_sizes_strides={rewrite(source): sizes[source] for source in sizes},
            _aotautograd_guards=list(map(in_fields, self.state.aotautograd_guards)),
        )
        code = type(self.shapes.python_code_parts)(list(map(in_text, self.shape_conditions())))
        shapes = dataclasses.replace(self.shapes, python_code_parts=code, verbose_code_parts=code)
        changed = [
            Guard(function, rewrite(source), {k: rewrite(v) for k, v in options.items()})
            for function, source, options in self.guards
        ]
        return GuardSet(changed, state, shapes, self.global_state)


@dataclass
class Recording:
    """What Dynamo went by in one trace.

    `constants` are as the tracer read them, which another thread may have changed since.
    `added` names the globals that it put beside the frame's own.
    """

    guards: GuardSet | None = None
    inlined: dict[FunctionType, CodeType] = field(default_factory=dict)
    constants: dict[Source, Any] = field(default_factory=dict)
    added: frozenset[str] = frozenset()


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Goes round one trace, under Dynamo's lock. The manager that Dynamo returns for it has only
    the guards on sizes, so it must never serve."""
    final, attempts = Recording(), defaultdict[Any, Recording](Recording)
    inline, wrap = InliningInstructionTranslator.build_inline_tracer, VariableBuilder.__call__

    def of(output: Any) -> Recording:
        return attempts[output.tracing_context]

    def inlining(parent: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(real := vars(vars(function).get("vt", function)).get("fn"), FunctionType):
            of(parent.output).inlined.setdefault(real, real.__code__)
        return inline(parent, function, *args, **kwargs)

    def wrapping(builder: Any, value: Any) -> Any:
        if type(value) in _CONSTANTS:
            of(builder.tx.output).constants.setdefault(builder.source, value)
        elif type(value) is MethodDescriptorType:  # Dynamo leaves `Tensor.sum` unguarded.
            builder.install_guards(guards.GuardBuilder.ID_MATCH)
        return wrap(builder, value)

    def manager_for(code: CodeType, output: Any, *_args: Any, **_kwargs: Any) -> Any:
        final.guards, manager = _take_guards(code, output)
        final.inlined, final.constants = of(output).inlined, of(output).constants
        final.added = frozenset({*output.installed_globals, *output.import_sources})
        return manager

    with (
        torch._dynamo.config.patch(_SETTINGS),
        mock.patch.object(convert_frame, "CheckFunctionManager", manager_for),
        mock.patch.object(VariableBuilder, "__call__", wrapping),
        mock.patch.object(
            InliningInstructionTranslator, "build_inline_tracer", staticmethod(inlining)
        ),
    ):
        try:
            yield final
        finally:
            attempts.clear()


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
    return GuardSet(list(map(_plain, found)), bare, manager.shape_code_parts, global_state), manager


def _plain(guard: DynamosGuard) -> Guard:
    """A tensor's guard has the tensor as its `value`, which the source gives too."""
    function: Any = guard.create_fn
    if not isinstance(function, functools.partial) or function.args:
        return Guard(function, guard.originating_source, {})
    options = dict(function.keywords)
    if function.func in (guards.GuardBuilder.TENSOR_MATCH, guards.GuardBuilder.NOT_NONE_MATCH):
        options.pop("value", None)
    return Guard(function.func, guard.originating_source, options)


class Manager:
    """Dynamo's own manager for `chosen`, which are guards of `whole`. It accepts what `values` has.

    It is checked inside `checking`. `compared_tensors` names those that must be distinct.
    """

    def __init__(
        self, code: CodeType, whole: GuardSet, chosen: Sequence[Guard], values: Values
    ) -> None:
        state = dataclasses.replace(
            whole.state,
            local_scope=values.arguments,
            global_scope=values.scope,
            torch_function_mode_stack=function_modes(),
            guard_on_key_order=set(),
        )
        with torch._dynamo.config.patch(_SETTINGS), without_autograds_keys():
            built = _Built(code, state, whole, chosen, values, self)
        self._root = built.guard_manager.root
        self.compared_tensors = frozenset(built.guard_manager.no_tensor_aliasing_sources)
        self.is_alive = True
        del built.guard_manager  # A finalizer keeps `built` as long as any class that is guarded.

    def check(self, arguments: dict[str, Any]) -> bool:
        return self._root.check(arguments) and self.is_alive

    def complaint(self, arguments: dict[str, Any]) -> str:
        """In Dynamo's words, which are only for people to read."""
        parts = self._root.check_verbose(arguments).verbose_code_parts
        return parts[0].strip() if parts else "an object that it was traced for is gone"


class _Built(guards.CheckFunctionManager):
    def __init__(
        self,
        code: CodeType,
        state: Any,
        whole: GuardSet,
        chosen: Sequence[Guard],
        values: Values,
        owner: Manager,
    ) -> None:
        def share_values(builder: Any, _guard: DynamosGuard) -> None:
            builder.src_get_value_cache = values.known
            builder.key_order_guarded_dict_ids = {id(values[source]) for source in whole.ordered}

        self._owner = weakref.ref(owner)
        self._chosen = [DynamosGuard(chosen[0].source, share_values)] + [
            DynamosGuard(source, functools.partial(function, **options) if options else function)
            for function, source, options in chosen
        ]
        try:
            super().__init__(code, OutputGraphCommon(state), shape_code_parts=whole.shapes)
        finally:
            self._chosen, self.output_graph, self.shape_code_parts = [], None, None

    def build_guards(self, _sorted: Any, *args: Any, **kwargs: Any) -> Any:
        return super().build_guards(self._chosen, *args, **kwargs)

    def invalidate(self, obj_str: str) -> None:
        """An object that is guarded by its address has died, so another may get that address."""
        if (owner := self._owner()) is not None:
            owner.is_alive = False


# What the guards on torch's own state read


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def default_device() -> torch.device | None:
    return _device.CURRENT_DEVICE


def traceable_saved_tensors_hooks() -> Any:
    hooks = aot.top_saved_tensors_hooks()
    return hooks if aot.saved_tensors_hooks_are_inlineable(hooks) else None


def global_state_guard(state: str, **changes: Any) -> Any:
    """It has `check()` and `reason()`."""
    guard: Any = native.GlobalStateGuard()
    guard.__setstate__(json.dumps(json.loads(state) | changes))
    return guard


def holds(condition: str, values: Values) -> bool:
    """Evaluates one of `shape_conditions`."""
    names = {**SYMPY_INTERP, **guards._get_closure_vars(), "L": values.arguments, "G": values.scope}
    return bool(eval(condition, names))


# Tensors

_KEY = torch._C.DispatchKey
_OF_AUTOGRAD = functools.reduce(
    torch._C.DispatchKeySet.add,
    (_KEY.AutogradFunctionality, _KEY.AutogradOther, _KEY.AutogradNestedTensor),
    torch._C.DispatchKeySet(_KEY.ADInplaceOrView),
)
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def without_autograds_keys() -> contextlib.AbstractContextManager[Any]:
    """Guards on tensors are built and checked in it, so they cannot tell inference mode."""
    return torch._C._ExcludeDispatchKeyGuard(_OF_AUTOGRAD)


def checking(check: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that checks guards. A manager has a mutex, which no fork may find taken."""
    with _lock, without_autograds_keys():
        return check(*args)


def dispatch_keys(tensor: torch.Tensor) -> int:
    """As a guard sees them inside `checking`."""
    return (torch._C._dispatch_keys(tensor) - _OF_AUTOGRAD).raw_repr()


def layouts_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's test that distinct tensors have the types and layouts that these have now."""
    check: Any = native.TensorGuards
    return check(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
