"""Calls of compiled functions: which model each is of, and when Dynamo traces inside one."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CellType, FrameType, FunctionType
from typing import Any, NamedTuple, Protocol

from torch._dynamo import eval_frame
from torch._dynamo.callback import CompilationCallbackHandler
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook

from fxsplit_backend._torch.dynamo import graph_break_after
from fxsplit_backend._torch.results import traces_the_outermost
from fxsplit_backend._torch.thread_patch import ThreadPatch

_SERVING = __name__.partition(".")[0] + ".serving."
#: Code that asks one of these may do something in eager that its trace does not show.
_ASKS_IF_TRACED = {"is_compiling", "is_dynamo_compiling"}


class Model(NamedTuple):
    """What was given to `torch.compile` or `accelerate`. A module goes by its class's name."""

    name: str = "the model"
    is_module: bool = False
    is_accelerated: bool = False


class CompiledCall:
    """A call that is under way, read from the frame of `torch.compile`'s wrapper."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._locals = frame, frame.f_locals
        self.function: Any = self._locals["fn"]

    @staticmethod
    def innermost() -> "CompiledCall | None":
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != "compile_wrapper":
            frame = frame.f_back
        return None if frame is None else CompiledCall(frame)

    @property
    def _is_accelerated(self) -> bool:
        """`accelerate` compiles a function of ours, which takes the module and has its name."""
        return str(getattr(self.function, "__globals__", {}).get("__name__")).startswith(_SERVING)

    @property
    def module(self) -> Module | None:
        if self._is_accelerated:
            found = next(iter(self._locals["args"]), None)
        else:
            found = inspect.unwrap(self.function, stop=lambda f: isinstance(f, Module))
            found = getattr(self.function, "__self__", getattr(found, "__self__", found))
        return found if isinstance(found, Module) else None

    @property
    def model(self) -> Model:
        module, function = self.module, inspect.unwrap(self.function)
        if module is not None and not self._is_accelerated:
            return Model(type(module).__name__, is_module=True)
        name = getattr(function, "__name__", type(function).__name__)
        return Model(name, module is not None, module is not None)

    def is_of(self, function: tuple[str, int, str] | None) -> bool:
        """Whether it starts in that function. Dynamo also reuses a trace inside other calls."""
        entries = self.function, getattr(type(self.module), "forward", None)
        codes = filter(None, (getattr(entry, "__code__", None) for entry in entries))
        return function in [(c.co_filename, c.co_firstlineno, c.co_name) for c in codes]

    def repeats(self) -> tuple[Callable[[], Any], Callable[[], Any]] | None:
        """The same call again, compiled and in eager.

        None unless it is of a module in which eager would run no hook and nothing compiled.
        """
        if (module := self.module) is None or _has_any_global_hook():
            return None
        for part in module.modules():
            is_compiled = part._compiled_call_impl is not None or "forward" in vars(part)
            if is_compiled or part._forward_hooks or part._forward_pre_hooks:
                return None
        args, kwargs, frame = self._locals["args"], self._locals["kwargs"], self._frame
        cells = tuple(CellType(self._locals[name]) for name in frame.f_code.co_freevars)
        compiled: Any = FunctionType(frame.f_code, frame.f_globals, closure=cells)
        caller = frame.f_back.f_locals.get("self") if frame.f_back else None
        if isinstance(caller, eval_frame.OptimizedModule):
            if caller._forward_hooks or caller._forward_pre_hooks:
                return None
            compiled = caller
        return (
            functools.partial(compiled, *args, **kwargs),
            functools.partial(self.function, *args, **kwargs),
        )


def current_model() -> Model:
    call = CompiledCall.innermost()
    return Model() if call is None else call.model


def is_the_whole_call(graph: Any) -> bool:
    """Whether the graph being compiled is all that its call does, compiled or in eager."""
    if not traces_the_outermost() or graph_break_after(graph) is not None:
        return False
    tracer = InstructionTranslator.current_tx().output.root_tx
    output = tracer.output
    changed = (type(v.mutation_type).__name__ for v in output.side_effects._get_modified_vars())
    names = (code.co_names for code in output.tracing_context.traced_code)
    is_quiet = not (output.random_calls or tracer.debug_locals)
    is_quiet &= all(kind.endswith("New") for kind in changed)
    return is_quiet and all(map(_ASKS_IF_TRACED.isdisjoint, names))


class Watcher(Protocol):
    def call_begins(self, call: CompiledCall) -> None: ...

    def dynamo_traces(self) -> contextlib.AbstractContextManager[object]: ...


_watchers: list[Watcher] = []


def _on_call(callback_for: Callable[[Any], Any], callback: Any) -> Any:
    """Only the wrapper can tell of a call that Dynamo has left to eager whole."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "compile_wrapper" and callback:
        call = CompiledCall(frame)
        for watcher in _watchers.copy():
            watcher.call_begins(call)
    return callback_for(callback)


@contextlib.contextmanager
def _on_trace(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for watcher in _watchers.copy():
            stack.enter_context(watcher.dynamo_traces())
        with usual(*args, **kwargs):
            yield


_CALLS = ThreadPatch(lambda: [(eval_frame, "_callback_from_stance")], _on_call)
# `torch.compiler.reset()` would drop a callback that is registered there.
_TRACES = ThreadPatch(lambda: [(CompilationCallbackHandler, "install_callbacks")], _on_trace)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """It hears of calls and traces in all threads."""
    _watchers.append(watcher)
    try:
        with _CALLS.installed(), _TRACES.installed():
            yield
    finally:
        _watchers.remove(watcher)


def unwatched(*, compiles: bool) -> contextlib.AbstractContextManager[None]:
    """No watcher hears of this thread's calls. Unless it `compiles`, they run in eager."""
    return _CALLS.using(lambda usual, callback: usual(callback) if compiles else None)
