"""The guards of a trace as data, and the guard managers that Dynamo builds of them."""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards as native
from torch._dynamo import guards
from torch._dynamo.output_graph import OutputGraphCommon
from torch._functorch._aot_autograd import utils as aot
from torch._guards import Guard as DynamosGuard
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _device

from fxsplit_backend._torch.sources import AttrSource, Source, Values
from fxsplit_backend._torch.thread_patch import ThreadPatch

#: Each kind of guard that this torch has.
KINDS = frozenset(name for name in vars(guards.GuardBuilder) if name.isupper())
#: Python 3.13.0 does not tell torch of each change to an instance's dict.
HAS_DICT_VERSIONS = sys.version_info[:3] != (3, 13, 0)
dict_version: Callable[[dict[Any, Any]], int] = native.dict_version

#: These turn off the short cuts by which Dynamo overlooks a change.
SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "caching_precompile": False,
    # And these have the guards compiled in the way that can be repeated in another process.
    "use_lamba_guard_for_object_aliasing": False,
    "enable_cpp_symbolic_shape_guards": False,
}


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
    `copyable` says how far a dense copy may stand in for each argument of a module's call.
    `generated` remembers the Python source that Dynamo has made of such code, which takes long.
    """

    guards: Sequence[Guard]
    state: Any
    shapes: Any
    global_state: str
    copyable: Mapping[int | str, int]
    generated: dict[tuple[str, ...], tuple[str, ...]] = dataclasses.field(default_factory=dict)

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
        pairs = self.generated.items()
        generated = {tuple(map(in_text, key)): tuple(map(in_text, made)) for key, made in pairs}
        return GuardSet(changed, state, shapes, self.global_state, self.copyable, generated)

    def generate(self, make: Callable[..., Any], conditions: Sequence[str], names: str) -> Any:
        """Stands in for `make`, which is Dynamo's `build_guard_function`."""
        if (key := (names, *conditions)) not in self.generated:
            self.generated[key] = make(conditions, names)
        return self.generated[key]


_GENERATOR = ThreadPatch(lambda: [(guards, "build_guard_function")])


class Manager:
    """Dynamo's own manager for `chosen`, which are guards of `whole`. It accepts what `values` has.

    It is checked inside `checking`. `distinct` numbers the guards of tensors that must be distinct.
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
        settings = torch._dynamo.config.patch(SETTINGS)
        with settings, without_autograds_keys(), _GENERATOR.using(whole.generate):
            built = _Built(code, state, whole, chosen, values, self)
        self._root = built.guard_manager.root
        names = frozenset(built.guard_manager.no_tensor_aliasing_sources)
        tensors = ((i, guard) for i, guard in enumerate(chosen) if guard.kind == "TENSOR_MATCH")
        self.distinct = frozenset(i for i, guard in tensors if guard.source.name in names)
        self.is_alive = True
        del built.guard_manager  # A finalizer keeps `built` as long as any class that is guarded.

    def check(self, arguments: dict[str, Any]) -> bool:
        return self._root.check(arguments) and self.is_alive

    def complaint(self, arguments: dict[str, Any]) -> str:
        """In Dynamo's words. It is empty if an object that is guarded by identity has died."""
        parts = self._root.check_verbose(arguments).verbose_code_parts
        return parts[0].strip() if parts else ""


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

    def build_guards(self, sorted_guards: Any, *args: Any, **kwargs: Any) -> Any:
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


def evaluate(condition: str, values: Values) -> Any:
    """The value of one of `shape_conditions`, or of a part of one."""
    names = {**SYMPY_INTERP, **guards._get_closure_vars(), "L": values.arguments, "G": values.scope}
    return eval(condition, names)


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
