"""Stands between Dynamo's hook on Python's frames and its tracer.

The hook finds a frame's compiled code in a cache, and on a miss it asks the tracer. We answer
first: with code that was stored, with "run it as it is", or with a trace of our own settings.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, Protocol

import torch
from torch._C._dynamo.eval_frame import (
    get_eval_frame_callback,
    set_code_exec_strategy,
    set_eval_frame,
)
from torch._dynamo import convert_frame, eval_frame, guards, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import (
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from torch._dynamo.utils import orig_code_map
from torch._guards import CompileId
from torch.autograd import forward_ad

Answer = ConvertFrameReturn

_DISABLED = "_torchdynamo_disable"
_READS = {"call_size", "call_stride", "call_storage_offset"}
_READS |= {"record_pregraph_bytecode_enter", "record_pregraph_bytecode_exit"}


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
    """Whether a tracer, a dispatch mode, a transform of `torch.func` or forward-mode AD wants to
    see this thread's operators."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    has_hook = get_eval_frame_callback() or torch._C._len_torch_dispatch_stack()
    return bool(has_hook or is_transformed or torch._C._is_tracing())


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


def skipped(actions: tuple[int, int]) -> Answer:
    return Answer(FrameExecStrategy(*map(FrameAction, actions)))


def with_code(frame: Frame, code: CodeType, fits: Callable[[dict[str, Any]], bool]) -> Answer:
    """`code` stands in for this frame, and for each later one whose locals fit."""
    orig_code_map[code] = frame.f_code  # Dynamo looks there when it traces the frame again.
    manager: Any = guards.GuardManagerWrapper()
    reason = ["the guards of a trace"]
    try:
        manager.root.add_lambda_guard(fits, reason, None)
    except TypeError:  # Up to torch 2.11.
        manager.root.add_lambda_guard(fits, reason)
    manager.diff_guard_root = manager.root
    manager.global_scope, manager.closure_vars = {"G": {}}, {}
    number = CompileId(frame_id=0, frame_compile_id=0)
    return wrap_guarded_code(GuardedCode(code, manager, number))


def run(code: CodeType, scope: dict[str, Any], arguments: Mapping[str, Any]) -> Any:
    """Runs a trace's code as Dynamo would, in the place of a frame with these locals."""
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + starred.bit_count()
    flat = code.replace(co_flags=code.co_flags ^ starred, co_argcount=count, co_kwonlyargcount=0)
    cells = (CellType(arguments[n]) if n in arguments else CellType() for n in code.co_freevars)
    function = FunctionType(flat, scope, None, None, tuple(cells))
    return function(*map(arguments.get, code.co_varnames[:count]))


def outside_the_hook(code: CodeType, scope: dict[str, Any]) -> FunctionType:
    """A trace's code as a function for a thread whose hook is off.

    Dynamo wraps the graph, and each read of a size, in a function that turns the hook off. This
    has globals of its own, without the wrappers.
    """

    def bare(thing: Any) -> Any:
        return getattr(thing, "__wrapped__", thing) if hasattr(thing, _DISABLED) else thing

    own = {name: scope[name] for name in ("__name__", *code.co_names) if name in scope}
    for name, thing in own.items():
        if thing is utils:
            members = {n: getattr(utils, n) for n in code.co_names if hasattr(utils, n)}
            members |= {n: inspect.unwrap(members[n]) for n in members.keys() & _READS}
            own[name] = SimpleNamespace(**members)
        elif name.startswith("__compiled_fn"):
            own[name] = bare(thing)
    has_inner_code = any(isinstance(constant, CodeType) for constant in code.co_consts)
    return FunctionType(code, scope if has_inner_code else own)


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


def changing_integers(paths: Iterable[str]) -> contextlib.AbstractContextManager[Any]:
    """A trace inside makes the integers at these paths symbolic, as far as the model allows."""
    config: Any = torch.compiler.config
    patterns = [config.dynamic_sources, *(f"{re.escape(path)}$" for path in paths)]
    return config.patch(dynamic_sources=",".join(filter(None, patterns)))


def with_fixed_sizes() -> contextlib.AbstractContextManager[Any]:
    """A trace inside is as under `torch.compile(dynamic=False)`."""
    return torch._dynamo.config.patch(automatic_dynamic_shapes=False, assume_static_by_default=True)


def code_of(answer: Answer) -> CodeType | None:
    """What Dynamo has made of a frame, if it has traced it."""
    return None if answer.guarded_code is None else answer.guarded_code.code
