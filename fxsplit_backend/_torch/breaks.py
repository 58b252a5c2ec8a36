"""What Dynamo gave up on: its graph breaks, and the frames that it left to eager whole."""

import linecache
import re
import time
import traceback
from collections.abc import Collection
from typing import Any, NamedTuple

from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import config, convert_frame, utils
from torch._dynamo.symbolic_convert import InstructionTranslator

#: How the name of the function that goes on after a graph break begins.
RESUMED = "torch_dynamo_resume_in_"
_LIMIT = "recompile limit exceeded"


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

    def seconds(self) -> float:
        return float(sum(entry.duration_us or 0 for entry in self.compilations())) / 1e6

    def breaks(self) -> list[Break]:
        reasons = [entry for entry in _reasons() if id(entry) not in self._earlier]
        return _breaks(reasons, self.compilations())


def breaks_on_the_way() -> list[Break]:
    """The breaks that led to the frame being compiled: those at which its callers now stand."""
    stack = list(traceback.walk_stack(None))
    lines = {(frame.f_code.co_filename, line) for frame, line in stack}
    functions = {
        (f.f_code.co_filename, f.f_code.co_firstlineno, f.f_code.co_name) for f, _ in stack
    }
    return _breaks(
        [e for e in _reasons() if any((f.filename, f.lineno) in lines for f in e.user_stack[:1])],
        [e for e in _compilations() if _function(e) in functions],
    )


#: Its file, its first line and its name.
Function = tuple[str, int, str]


class Tracing(NamedTuple):
    """Of the frame being compiled: which function it is, the time so far, and why the graphs
    that it had did not fit."""

    function: Function | None = None
    seconds: float | None = None
    cause: str | None = None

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
            (time.time_ns() - context._start_time_ns) / 1e9,
            cause and re.sub(r"^\d+/\d+: |\s+#.*", "", cause.splitlines()[0]),
        )


def given_up(functions: Collection[Function | None]) -> list[Break]:
    """What Dynamo has left to eager at any time: of these functions or, if none, of any."""
    latest = {_function(entry): entry for entry in _compilations()}
    found = _breaks([], [e for key, e in latest.items() if not functions or key in functions])
    # Dynamo's record of reaching its limit does not say where.
    if limit := next((r for e in _compilations() if _LIMIT in (r := e.fail_reason or "")), None):
        for code in filter(None, (ref() for ref in list(convert_frame.input_codes.seen))):
            function = code.co_filename, code.co_firstlineno, code.co_name
            is_full = len(_debug_get_cache_entry_list(code)) >= config.recompile_limit
            if is_full and (not functions or function in functions):
                found.append(Break(limit, *function))
    return found


def _function(compilation: Any) -> Function:
    return compilation.co_filename, compilation.co_firstlineno, compilation.co_name


def _breaks(reasons: list[Any], compilations: list[Any]) -> list[Break]:
    found = []
    for entry in (entry for entry in reasons if _LIMIT not in entry.reason):
        places = [(frame.filename, frame.lineno) for frame in entry.user_stack] or [(None, 0)]
        found.append(Break(entry.reason, *places[-1]))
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
