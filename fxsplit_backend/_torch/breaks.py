"""What Dynamo gave up on: its graph breaks, and the frames that it left to eager whole."""

import inspect
import linecache
import os
import re
import time
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import config, convert_frame, utils
from torch._dynamo.symbolic_convert import InstructionTranslator

#: How the name of the function that goes on after a graph break begins.
RESUMED = "torch_dynamo_resume_in_"
_LIMIT = "recompile limit exceeded"
#: The folders of torch and of this package, whose code all models go through.
_SHARED = tuple(f"{Path(file).parents[1]}{os.sep}" for file in (convert_frame.__file__, __file__))


class Break(NamedTuple):
    """`skipped` names the function that runs in eager because of the break, if one does."""

    reason: str
    file: str | None
    line: int
    skipped: str | None = None

    @property
    def code(self) -> str:
        return linecache.getline(self.file or "", self.line).strip()


class BreakLog:
    """The breaks that Dynamo meets, in any thread, from now on."""

    def __init__(self) -> None:
        self._earlier = {id(entry): entry for entry in (*_reasons(), *_compilations())}

    def compilations(self) -> list[Any]:
        """Dynamo's metrics of each frame that it has tried since. It keeps only the last 64."""
        return [entry for entry in _compilations() if id(entry) not in self._earlier]

    def breaks(self, code: "ModelCode | None" = None) -> list[Break]:
        """All of them, or those in one model's code."""
        reasons = [entry for entry in _reasons() if id(entry) not in self._earlier]
        if code is None:
            return _breaks(reasons, self.compilations())
        return _breaks(code.reasons(reasons), code.compilations(self.compilations()))


def breaks_on_the_way() -> list[Break]:
    """The breaks that led to the frame being compiled: those at which its callers now stand."""
    stack = list(traceback.walk_stack(None))
    lines = {_line(f.f_code.co_filename, line, f.f_code.co_name) for f, line in stack}
    functions = {
        (f.f_code.co_filename, f.f_code.co_firstlineno, f.f_code.co_name) for f, _ in stack
    }
    starts = [(entry, frame) for entry in _reasons() for frame in entry.user_stack[:1]]
    return _breaks(
        [e for e, f in starts if _line(f.filename, f.lineno, f.name) in lines],
        [e for e in _compilations() if _function(e) in functions],
    )


def _line(file: str, number: int, function: str) -> tuple[str, int, str]:
    """All accelerated models start at one line of ours, each in a function of its own name."""
    return file, number, function * file.startswith(_SHARED[1])


#: Its file, its first line and its name.
Function = tuple[str, int, str]


class Tracing(NamedTuple):
    """Of the frame being compiled: which function it is, the `perf_counter` at one moment of its
    trace, and why the graphs that it had did not fit. `metrics` get the duration at the end."""

    function: Function | None = None
    at: float | None = None
    cause: str | None = None
    metrics: Mapping[str, Any] | None = None

    @staticmethod
    def now() -> "Tracing":
        context: Any = utils.get_metrics_context()
        try:
            code = InstructionTranslator.current_tx().output.root_tx.f_code
        except AttributeError:  # A backward graph, or one that was loaded.
            return Tracing()
        cause = context._metrics.get("recompile_reason")
        return Tracing(
            (code.co_filename, code.co_firstlineno, code.co_name),
            time.perf_counter(),
            cause and re.sub(r"^\d+/\d+: |\s+#.*", "", cause.splitlines()[0]),
            context._metrics,
        )

    @property
    def seconds(self) -> float | None:
        """Of a trace that has ended."""
        return None if self.metrics is None else self.metrics.get("duration_us", 0) / 1e6


def seconds_traced_so_far() -> float:
    """Of the frame being compiled, if there is one."""
    context: Any = utils.get_metrics_context()
    return (time.time_ns() - context._start_time_ns) / 1e9 if context.in_progress() else 0.0


class ModelCode:
    """The code that is one model's own: some functions, and the methods of its modules' classes.

    It holds no module.
    """

    def __init__(self) -> None:
        self.functions: set[Function | None] = set()
        self._classes: set[type] = set()
        self._lines: set[tuple[str, int | None]] = set()

    def copy(self) -> "ModelCode":
        twin = ModelCode()
        twin.functions, twin._lines = set(self.functions), set(self._lines)
        return twin

    def add(self, function: Any, classes: Iterable[type]) -> None:
        if code := getattr(function, "__code__", None):
            self.functions.add((code.co_filename, code.co_firstlineno, code.co_name))
        bases = {base for kind in classes for base in kind.__mro__} - self._classes
        self._classes |= bases
        methods = (method for base in bases for method in list(vars(base).values()))
        for each in filter(inspect.isfunction, (getattr(function, "__func__", function), *methods)):
            own = getattr(inspect.unwrap(each), "__code__", each.__code__)
            if not own.co_filename.startswith(_SHARED):
                lines = {own.co_firstlineno, *(line for *_, line in own.co_lines())}
                self._lines |= {(own.co_filename, line) for line in lines}

    def reasons(self, reasons: list[Any]) -> list[Any]:
        lines = self._with_callees()
        return [entry for entry in reasons if not lines.isdisjoint(_places(entry)[:1])]

    def compilations(self, compilations: Iterable[Any]) -> list[Any]:
        lines = self._with_callees()
        return [
            entry
            for entry in compilations
            if _function(entry) in self.functions
            or _function(entry)[:2] in lines
            or (entry.fail_user_frame_filename, entry.fail_user_frame_lineno) in lines
        ]

    def _with_callees(self) -> set[tuple[str, int | None]]:
        """A break inside another function shows that the model calls that."""
        stacks = (s for s in map(_places, _reasons()) if not self._lines.isdisjoint(s[:1]))
        return self._lines | {p for s in stacks for p in s if not p[0].startswith(_SHARED)}

    def given_up(self) -> list[Break]:
        """What Dynamo has left to eager of it, at any time."""
        latest = {_function(entry): entry for entry in _compilations()}
        return _breaks([], self.compilations(latest.values()))

    def at_the_limit(self) -> list[Break]:
        """Its functions that may have no more graphs. Dynamo's record does not say which."""
        found = []
        if any(_LIMIT in (entry.fail_reason or "") for entry in _compilations()):
            for code in filter(None, (ref() for ref in list(convert_frame.input_codes.seen))):
                function = code.co_filename, code.co_firstlineno, code.co_name
                is_full = len(_debug_get_cache_entry_list(code)) >= config.recompile_limit
                if is_full and (function in self.functions or function[:2] in self._lines):
                    found.append(Break(_LIMIT, *function))
        return found


def _places(reason: Any) -> list[tuple[str, int]]:
    return [(frame.filename, frame.lineno) for frame in reason.user_stack]


def _function(compilation: Any) -> Function:
    return compilation.co_filename, compilation.co_firstlineno, compilation.co_name


def _breaks(reasons: list[Any], compilations: list[Any]) -> list[Break]:
    found = []
    for entry in (entry for entry in reasons if _LIMIT not in entry.reason):
        found.append(Break(entry.reason, *[(None, 0), *_places(entry)][-1]))
    for entry in compilations:
        is_ours = "BackendCompilerFailed" in (entry.fail_type or "")
        if entry.fail_reason and not is_ours and _LIMIT not in entry.fail_reason:
            file = entry.fail_user_frame_filename or entry.co_filename
            line = entry.fail_user_frame_lineno or entry.co_firstlineno
            found.append(Break(entry.fail_reason, file, line, entry.co_name))
    return found


def _reasons() -> list[Any]:
    return list(utils.graph_break_reasons)


def _compilations() -> list[Any]:
    return list(utils.get_compilation_metrics())
