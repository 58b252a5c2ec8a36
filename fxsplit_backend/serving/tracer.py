"""Gets a trace for a frame that has none: the one that an earlier run has kept, or a new one."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.nn import Module

from fxsplit_backend._torch import frames, pickling
from fxsplit_backend._torch.breaks import Break, BreakLog
from fxsplit_backend._torch.dynamo_cache import dropping_weak_references, without_recompile_limits
from fxsplit_backend._torch.fakes import results_remembered
from fxsplit_backend._torch.recording import Recording, recording
from fxsplit_backend._torch.reuse import shadowed_parts, sizes_seen, take_as_seen
from fxsplit_backend.backend import backend_for
from fxsplit_backend.errors import FxsplitError, noting_warnings, warn
from fxsplit_backend.frontend.bytecode import key_of
from fxsplit_backend.frontend.guards.describe import PLAIN
from fxsplit_backend.frontend.shapes import trace_with_sizes
from fxsplit_backend.options import Options
from fxsplit_backend.progress import Wait
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.serving.traces import LoadedTrace, NewTrace, StoredTrace, Trace
from fxsplit_backend.storage import architecture
from fxsplit_backend.storage.kept import UNSEEN, UNSTORABLE, Kept, KeptFile, Shelf, Unkept

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Miss:
    """A frame in a call of `module`. `trace` has Dynamo trace it."""

    frame: frames.Frame
    module: Module | None
    trace: Callable[[], frames.Answer]


@dataclass(frozen=True)
class Outcome:
    """A `trace`, or else Dynamo's `answer`, which may be that the frame is `skipped` for good.

    `kept` is the trace as another process can have it, and `file` its place in the cache.
    `obstacle` says why it has none of either. It may not recur unless it `is_lasting`.
    """

    trace: Trace | None = None
    answer: frames.Answer | None = None
    skipped: tuple[int, int] | None = None
    breaks: Sequence[Break] = ()
    kept: Kept | None = None
    file: KeptFile | None = None
    obstacle: str = ""
    is_lasting: bool = True


@dataclass(frozen=True)
class _Carried:
    """`assumed` is as in `Recording`, and `sizes` is what Dynamo had learnt of the frame's."""

    trace: StoredTrace
    assumed: Sequence[tuple[Callable[[], Any], Any]]
    sizes: dict[Any, Any]
    breaks: Sequence[Break]


class KeptTrace(LoadedTrace):
    """One that the cache or a child had. Unlike after a `load`, a miss beside it is no surprise."""


class Candidate:
    """A kept trace that may fit a frame. Raises ImportError or AttributeError if code is gone."""

    def __init__(self, kept: Kept, options: Options) -> None:
        self._kept, self._options = kept, options
        self._carried: _Carried = pickling.loads(kept.trace, imports_packages=False)
        self.trace, self.breaks = self.afresh(), self._carried.breaks

    def afresh(self) -> KeptTrace:
        """The trace, with guards that no frame has been given to yet."""
        kept, options = self._kept, self._options
        return KeptTrace(self._carried.trace, lambda _: kept.load_graph(options))

    def fits(self, frame: frames.Frame) -> bool:
        carried = self._carried
        is_current = carried.trace.guards.facts.edited() is None
        is_current = is_current and all(repr(f()) == repr(then) for f, then in carried.assumed)
        return is_current and self.trace.fits(frame)

    def take(self) -> None:
        """Leaves the process as tracing would have."""
        take_as_seen(self._carried.sizes)
        for message in self._kept.warnings:
            warn(message)


class Tracer:
    """For one model. `taken` names the files of the traces that the model has."""

    def __init__(self, options: Options, dynamic: bool | None) -> None:
        self._options, self._dynamic, self.taken = options, dynamic, set[str]()
        #: What the backend has compiled in the trace that is under way.
        self._graphs: list[tuple[CompiledGraph | None, str | None]] = []
        self.backend = backend_for(options, self._graphs.append)

    def in_the_call(self, miss: Miss, wait: Wait) -> Outcome:
        try:
            shelf, obstacle = self._shelf(miss), ""
        except Unkept as error:
            shelf, obstacle = None, str(error)
        wait.doing = "reading the cache"
        if shelf and (found := self._found(miss.frame, shelf)):
            found[1].take()
            return found[0]
        wait.doing = "tracing"
        outcome = self._traced(miss, shelf, is_carried=shelf is not None)
        return replace(outcome, obstacle=outcome.obstacle or obstacle)

    def in_a_child(self, miss: Miss) -> Outcome:
        """An outcome that can be pickled, with the graph in what is `kept`."""
        warnings.simplefilter("ignore")  # The parent gives them.
        shelf = None
        with contextlib.suppress(Unkept):
            shelf = self._shelf(miss)
        try:
            found = shelf and self._found(miss.frame, shelf, loads=False)
            outcome = found[0] if found else self._traced(miss, shelf, is_carried=True)
            if not found and outcome.kept and outcome.trace and outcome.trace.graph:
                outcome = replace(outcome, kept=outcome.kept.with_graph(outcome.trace.graph))
                if outcome.file and outcome.kept:
                    outcome.file.shelf.write(outcome.file.name, outcome.kept)
        except Exception as error:  # The call itself may have been at fault.
            words = str(error).strip().partition("\n")[0].rstrip(".")
            obstacle = f"tracing it raised {type(error).__name__} ({words})"
            return Outcome(obstacle=obstacle, is_lasting=isinstance(error, FxsplitError))
        return replace(outcome, trace=None, answer=None)

    def _shelf(self, miss: Miss) -> Shelf:
        """Its key has what Dynamo takes to stay as it is. Raises Unkept."""
        if self._options.cache is None or (module := miss.module) is None:
            raise Unkept
        dtypes = sorted({str(weight.dtype) for weight in module.parameters()})
        classes = [kind.__mro__ for kind in dict.fromkeys(map(type, module.modules()))]
        model = architecture.architecture_of(module), architecture.code_of(module), dtypes, classes
        shadowed = list(map(shadowed_parts, module.modules()))
        return Shelf(self._options, [self._dynamic, key_of(miss.frame.f_code), *model, shadowed])

    def _found(
        self, frame: frames.Frame, shelf: Shelf, *, loads: bool = True
    ) -> tuple[Outcome, Candidate] | None:
        for file in shelf.files(without=self.taken):
            try:
                if (candidate := Candidate(kept := file.kept, self._options)).fits(frame):
                    if loads:
                        candidate.trace.load()
                    found = Outcome(candidate.trace, breaks=candidate.breaks, kept=kept, file=file)
                    return found, candidate
            except Exception:  # The program may have changed in any way, and tracing copes.
                _log.info("A kept trace cannot be used", exc_info=True)
        return None

    def _traced(self, miss: Miss, shelf: Shelf | None, *, is_carried: bool) -> Outcome:
        frame, log = miss.frame, BreakLog()
        try:
            with (
                recording(frame.f_code) as recorded,
                without_recompile_limits(),
                dropping_weak_references(),
                results_remembered(),
                noting_warnings() as warned,
            ):
                answer = trace_with_sizes(frame, miss.trace, self._dynamic)
            graph, unseen = self._graphs[-1] if self._graphs else (None, None)
        finally:
            self._graphs.clear()  # Dynamo keeps the list for good.
        if (code := frames.code_of(answer)) is None:
            return Outcome(answer=answer, skipped=frames.skipping(answer), breaks=log.breaks())
        outcome = Outcome(trace := NewTrace(code, recorded, frame, graph), breaks=log.breaks())
        if not is_carried:
            return outcome
        try:
            kept = Kept(_packed(trace, recorded, frame, outcome.breaks), warned)
        except UNSTORABLE as error:
            return replace(outcome, obstacle=str(error))
        if odd := [call.func for call, result in recorded.assumed if type(result) not in PLAIN]:
            unseen = getattr(odd[0], "__name__", str(odd[0]))
        if unseen or shelf is None:
            return replace(outcome, kept=kept, obstacle=UNSEEN.format(unseen) * bool(unseen))
        file = shelf.new_file(kept)
        shelf.make_room(self.taken)
        if graph is None:
            shelf.write(file.name, kept)
        return replace(outcome, kept=kept, file=file)


def _packed(
    trace: NewTrace, recorded: Recording, frame: frames.Frame, breaks: Sequence[Break]
) -> bytes:
    """Without its graph."""
    assumed = {repr(call): (call, then) for call, then in recorded.assumed if type(then) in PLAIN}
    stored, sizes = trace.stored(lambda _graph: b""), sizes_seen(frame.f_code)
    return pickling.dumps(_Carried(stored, [*assumed.values()], sizes, breaks))
