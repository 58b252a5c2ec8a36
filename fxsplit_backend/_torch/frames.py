"""Stands between Dynamo's hook on Python's frames and its tracer.

The hook finds a frame's compiled code in a cache, and on a miss it asks the tracer. We answer
first: with code that was stored, with "run it as it is", or with a trace of our own settings.
"""

import contextlib
import ctypes
import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch._C._dynamo import guards as native_guards
from torch._C._dynamo.eval_frame import (
    get_eval_frame_callback,
    set_code_exec_strategy,
    set_eval_frame,
)
from torch._dynamo import convert_frame, eval_frame, guards
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import (
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from torch._guards import CompileId

TraceError = TorchDynamoException
Answer = ConvertFrameReturn


class Frame(Protocol):
    f_code: CodeType
    f_locals: dict[str, Any]
    f_globals: dict[str, Any]


#: Is given a frame, and a function that has Dynamo trace it.
OnMiss = Callable[[Frame, Callable[[], Answer]], Answer]


def intercepted(backend: Callable[..., Any], on_miss: OnMiss) -> Callable[[Any], Any]:
    """A decorator like `torch.compile`. Dynamo keeps `backend` for good, but not `on_miss`."""
    # `optimize` would also import its debugging tools, and with them all of AOTAutograd.
    hooks = Hooks()
    tracer: Any = _Interceptor(convert_frame.convert_frame(backend, hooks), on_miss)
    again: Any = functools.partial(intercepted, backend, on_miss)
    return eval_frame._optimize_catch_errors(tracer, hooks, rebuild_ctx=again)


class _Interceptor:
    def __init__(self, tracer: Any, on_miss: OnMiss) -> None:
        self._tracer, self._on_miss = tracer, on_miss
        self._torchdynamo_orig_backend = tracer._torchdynamo_orig_backend

    def _clone_with_backend(self, backend: Any) -> Any:
        return self._tracer._clone_with_backend(backend)

    def __call__(self, frame: Frame, *args: Any, **kwargs: Any) -> Answer:
        return self._on_miss(frame, lambda: self._tracer(frame, *args, **kwargs))


def has_work(frame: Frame) -> bool:
    """Dynamo passes over any other frame without tracing it."""
    is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
    return not is_generator and convert_frame.has_tensor_in_frame(frame)


def is_traced() -> bool:
    """Whether another tracer, or a dispatch mode, wants to see this thread's operators."""
    has_hook = get_eval_frame_callback()
    return bool(has_hook or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def is_switched_off() -> bool:
    """By `torch.compiler.set_stance`, which Dynamo's own entry then has to see to."""
    return eval_frame._stance.stance == "force_eager"


def in_eager() -> Answer:
    """For this call of the frame alone, and all that it calls."""
    return Answer(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


def skipping(answer: Answer) -> tuple[int, int] | None:
    """How Dynamo has decided to pass over all frames of this code, if it has."""
    strategy = answer.frame_exec_strategy
    is_skipped = answer.guarded_code is None and strategy.cur_action == FrameAction.SKIP
    actions = int(strategy.cur_action), int(strategy.recursive_action)
    return actions if is_skipped and answer.apply_to_code else None


def is_at_the_limit(answer: Answer) -> bool:
    """Whether Dynamo has decided to trace this code no more."""
    return answer.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY


def skipped(actions: tuple[int, int]) -> Answer:
    return Answer(FrameExecStrategy(*map(FrameAction, actions)))


def with_code(code: CodeType, fits: Callable[[dict[str, Any]], bool]) -> Answer:
    """`code` stands in for each frame whose locals fit."""
    manager: Any = guards.GuardManagerWrapper()
    reason = ["the conditions of a trace"]
    try:
        manager.root.add_lambda_guard(fits, reason, None)
    except TypeError:  # Up to torch 2.11.
        manager.root.add_lambda_guard(fits, reason)
    manager.diff_guard_root = manager.root
    manager.global_scope, manager.closure_vars = {"G": {}}, {}
    number = CompileId(frame_id=0, frame_compile_id=0)
    return wrap_guarded_code(GuardedCode(code, manager, number))


def pass_over(function: Callable[..., Any]) -> None:
    """Dynamo starts no graph in `function`, but may in what that calls."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
    set_code_exec_strategy(function.__code__, strategy)


pass_over(is_traced)


def pass_over_with_callees(function: Callable[..., Any]) -> None:
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def unhooked(function: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """As compiled code calls its graph: with the arguments one by one, and the hook off."""

    def call(*args: Any) -> Any:
        hook = set_eval_frame(None)
        try:
            return function(list(args))
        finally:
            set_eval_frame(hook)

    pass_over(call)
    return call


@contextlib.contextmanager
def changing(axes: Iterable[tuple[torch.Tensor, Sequence[int]]]) -> Iterator[None]:
    """A trace inside makes these sizes symbolic, as far as the model allows, and no other 1."""
    marked = [(tensor, dims, dict(vars(tensor))) for tensor, dims in axes]
    for tensor, dims, before in marked:
        if not any(name.startswith("_dynamo_") for name in before):  # The user's marks stay.
            torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
            ones = [i for i, size in enumerate(tensor.shape) if size == 1 and i not in dims]
            torch._dynamo.mark_static(tensor, ones)
    try:
        yield
    finally:
        for tensor, _, before in marked:
            for name in vars(tensor).keys() - before.keys():
                delattr(tensor, name)


def modes() -> tuple[Any, ...]:
    """The state of torch that a graph is traced for."""
    return (
        torch.is_grad_enabled(),
        torch._C._is_any_autocast_enabled() and tuple(map(_autocast, ("cpu", "cuda"))),
        torch.get_default_dtype(),
        torch._C._len_torch_function_stack(),
    )


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class Guard(NamedTuple):
    """`source` is Python, over `L` and `G`: a frame's locals and globals.

    What has to stay as it was is its "identity", "type", "value", "length", "layout" or "truth",
    or that it "exists". `changing` marks a tensor's sizes, and then strides, that need not.
    """

    aspect: str
    source: str
    changing: tuple[bool, ...] = ()


_ASPECTS = {
    **dict.fromkeys(("EQUALS_MATCH", "DICT_VERSION", "FLOAT_IS_NAN"), "value"),
    **dict.fromkeys(("NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH", "COMPLEX_IS_NAN"), "value"),
    **dict.fromkeys(("LENGTH_CHECK", "DICT_LENGTH"), "length"),
    **dict.fromkeys(("TYPE_MATCH", "FAKE_SCRIPT_TYPE_MATCH"), "type"),
    "MAPPING_KEYS_MATCH": "value",
    "ID_MATCH": "identity",
}
#: `modes` stands for some of these. The others matter only to autograd or to a further trace.
_IGNORED = re.compile(
    "GLOBAL_STATE|TORCH_FUNCTION_MODE_STACK|DEFAULT_DEVICE|NO_TENSOR_ALIASING|DISPATCH_KEY_SET"
    "|DIMENSION_DYNAMIC|top_saved_tensors_hooks|, '_dynamo_|DUAL_LEVEL|_functorch"
)


@dataclass(frozen=True)
class Traced:
    """The code that Dynamo has made of a frame."""

    code: CodeType
    _manager: Any

    @staticmethod
    def of(answer: Answer) -> "Traced | None":
        guarded = answer.guarded_code
        return None if guarded is None else Traced(guarded.code, guarded.guard_manager)

    def guards(self) -> Iterator[Guard]:
        root = self._manager.root
        yield from _guards_under(root)
        for leaf in root.get_epilogue_lambda_guards():
            yield from _guards_of(leaf, "")


def _guards_under(manager: Any) -> Iterator[Guard]:
    source, leaves = manager.get_source(), manager.get_leaf_guards()
    children = list(manager.get_child_managers())
    if isinstance(manager, native_guards.DictGuardManager):
        yield Guard("length", source)
        children += [m for pair in manager.get_key_value_managers().values() for m in pair if m]
    for leaf in leaves:
        yield from _guards_of(leaf, source)
    if not leaves and not children and "[" in source:
        yield Guard("exists", source)
    for child in children:
        yield from _guards_under(child)


def _guards_of(leaf: Any, source: str) -> Iterator[Guard]:
    kind = type(leaf).__name__
    for text in map(_without_comment, leaf.verbose_code_parts()):
        if kind in _ASPECTS:
            yield Guard(_ASPECTS[kind], source)
        elif layout := re.search(r"^check_tensor\(.* size=\[(.*)\], stride=\[(.*)\]\)$", text):
            numbers = re.findall(r"\w+", " ".join(layout.groups()))
            yield Guard("layout", source, tuple(number == "None" for number in numbers))
        elif not _IGNORED.search(f"{kind} {text}"):  # It says "set" of a frozenset too.
            # In torch 2.11 a set's guard reads the same whether it wants the item or its absence.
            aspect = "value" if kind == "SET_CONTAINS" else "truth"
            yield Guard(aspect, text.replace("set.__contains__(", "operator.contains("))


def _without_comment(text: str) -> str:
    return text.partition("  # ")[0].strip()


def guard_functions() -> Mapping[str, Any]:
    """What a guard's source may use."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return {**SYMPY_INTERP, **guards._get_closure_vars(), "operator": operator}


def versions_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], np.ndarray]:
    """Each number changes with its dict. The caller keeps the dicts alive.

    Python 3.11 has it in the dict's fourth word. NumPy fetches a thousand of those side by side,
    which matters after an engine has pushed them all out of the CPU's caches.
    """
    if sys.version_info >= (3, 12):
        return lambda: np.fromiter(map(native_guards.dict_version, dicts), np.uint64, len(dicts))
    first = min(map(id, dicts), default=0)
    places = np.array([(id(each) - first) // 8 + 3 for each in dicts], np.intp)
    words: Any = (ctypes.c_uint64 * (int(places.max(initial=0)) + 1)).from_address(first)
    span = np.frombuffer(words, np.uint64)
    return lambda: span[places]


def layouts_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Whether distinct tensors have the dtypes, devices, sizes and strides that these have now."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check
