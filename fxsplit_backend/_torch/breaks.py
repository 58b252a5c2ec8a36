"""What Dynamo gave up on: its graph breaks, and the frames that it left to eager whole."""

import linecache
import traceback
from typing import Any, NamedTuple

from torch._dynamo import utils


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

    def breaks(self) -> list[Break]:
        reasons = [entry for entry in _reasons() if id(entry) not in self._earlier]
        return _breaks(reasons, self.compilations())


def breaks_on_the_way() -> list[Break]:
    """The breaks that led to the frame being compiled: those at which its callers now stand."""
    stack = list(traceback.walk_stack(None))
    lines = {(frame.f_code.co_filename, line) for frame, line in stack}
    functions = {(frame.f_code.co_filename, frame.f_code.co_firstlineno) for frame, _ in stack}
    return _breaks(
        [e for e in _reasons() if any((f.filename, f.lineno) in lines for f in e.user_stack[:1])],
        [e for e in _compilations() if (e.co_filename, e.co_firstlineno) in functions],
    )


def _breaks(reasons: list[Any], compilations: list[Any]) -> list[Break]:
    found = []
    for entry in reasons:
        places = [(frame.filename, frame.lineno) for frame in entry.user_stack] or [(None, 0)]
        found.append(Break(entry.reason, *places[-1]))
    for entry in compilations:
        if entry.fail_reason and "BackendCompilerFailed" not in (entry.fail_type or ""):
            file = entry.fail_user_frame_filename or entry.co_filename
            line = entry.fail_user_frame_lineno or entry.co_firstlineno
            found.append(Break(entry.fail_reason, file, line, entry.co_name))
    return found


def _reasons() -> list[Any]:
    return list(utils.graph_break_reasons)


def _compilations() -> list[Any]:
    return list(utils.get_compilation_metrics())
