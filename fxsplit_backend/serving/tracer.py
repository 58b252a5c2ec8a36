"""Gets a trace for a frame that has none: the one that an earlier run has kept, or a new one."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from fxsplit_backend._torch import frames, pickling
from fxsplit_backend._torch.breaks import Break, BreakLog
from fxsplit_backend._torch.dynamo_cache import dropping_weak_references, without_recompile_limits
from fxsplit_backend._torch.fakes import results_remembered
from fxsplit_backend._torch.recording import Recording, recording
from fxsplit_backend._torch.recurrent import can_be_whole, traced_whole
from fxsplit_backend._torch.repeats import sizes_remembered, stacks_remembered
from fxsplit_backend._torch.reuse import shadowed_parts, sizes_seen, take_as_seen
from fxsplit_backend._torch.tracing import without_autocast
from fxsplit_backend.backend import backend_for
from fxsplit_backend.errors import FxsplitError, noting_warnings, warn
from fxsplit_backend.frontend.bytecode import key_of
from fxsplit_backend.frontend.guards.describe import PLAIN
from fxsplit_backend.frontend.shapes import trace_with_sizes
from fxsplit_backend.options import Options
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.serving.traces import LoadedTrace, NewTrace, StoredTrace, Trace
from fxsplit_backend.storage import architecture
from fxsplit_backend.storage.graphs import ENGINES, Valid
from fxsplit_backend.storage.kept import UNSEEN, UNSTORABLE, Kept, KeptFile, Shelf, Unkept

#: Of the weights, in the engines of a prompt and of a step.
_COPIES = 2

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Miss:
    """A frame in a call of `module`. `trace` has Dynamo trace it."""

    frame: frames.Frame
    module: Module | None
    trace: Callable[[], frames.Answer]
    #: Whether the frame is that of the outermost call, wherever it runs.
    is_outermost: bool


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
        #: Has the trace under way, if that is of the outermost frame.
        self._outermost: list[Miss] = []
        self.backend = backend_for(options, self._graphs.append, self._outermost.__len__)

    def find(self, miss: Miss, *, in_a_child: bool = False) -> Outcome | None:
        """A kept trace that fits. The parent of a child loads its graph."""
        shelf = self._shelf(miss)[0]
        for file in shelf.files(without=self.taken) if shelf else ():
            try:
                if not (candidate := Candidate(file.kept, self._options)).fits(miss.frame):
                    continue
                if not in_a_child:
                    candidate.trace.load()
            except Exception:  # The program may have changed in any way, and tracing copes.
                _log.info("A kept trace cannot be used", exc_info=True)
                continue
            candidate.take()
            return Outcome(candidate.trace, breaks=candidate.breaks, kept=file.kept, file=file)
        return None

    def in_a_child(self, miss: Miss) -> Outcome:
        """An outcome that can be pickled, with the graph in what is `kept`."""
        warnings.simplefilter("ignore")  # The parent gives them.
        has_threads = any(engine in sys.modules for engine in ENGINES)  # They did not come along.
        try:
            outcome = self.find(miss, in_a_child=True) or self.trace(miss, in_a_child=True)
            if outcome.kept and isinstance(outcome.trace, NewTrace) and outcome.trace.graph:
                kept = outcome.kept.with_graph(graph := outcome.trace.graph)
                if file := outcome.file:
                    file.shelf.write(file.name, kept)
                    if not has_threads and (built := self._with_engines(kept, graph, miss.frame)):
                        file.shelf.write(file.name, kept := built)
                outcome = replace(outcome, kept=kept)
        except Exception as error:  # The call itself may have been at fault.
            words = str(error).strip().partition("\n")[0].rstrip(".")
            obstacle = f"tracing it raised {type(error).__name__} ({words})"
            return Outcome(obstacle=obstacle, is_lasting=isinstance(error, FxsplitError))
        return replace(outcome, trace=None, answer=None)

    def _with_engines(self, kept: Kept, graph: CompiledGraph, frame: frames.Frame) -> Kept | None:
        """Builds and checks them, if the cache can take them to the parent."""
        args = Candidate(kept, self._options).trace.arguments_of_graph(frame)
        size = sum(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))
        if kept.valid is not Valid.ENGINES or _COPIES * size > self._options.cache_max_bytes:
            return None
        # The parent meets any fault again, and tells of it.
        with contextlib.suppress(Exception), noting_warnings() as warned, WORKER.waiting():
            with torch.no_grad(), without_autocast():
                graph.settle(args, races=False)
                graph.build_ahead(args, checks=True)
            if (built := kept.with_graph(graph)).valid is Valid.ENGINES and not warned:
                return built
        return None

    def _shelf(self, miss: Miss) -> tuple[Shelf | None, str]:
        """Its key has what Dynamo takes to stay as it is. Without one, there may be a reason."""
        if self._options.cache is None or (module := miss.module) is None:
            return None, ""
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            return None, "its lazy layers had no weights yet"
        dtypes = sorted({str(weight.dtype) for weight in module.parameters()})
        classes = [kind.__mro__ for kind in dict.fromkeys(map(type, module.modules()))]
        model = architecture.architecture_of(module), architecture.code_of(module), dtypes, classes
        parts = [self._dynamic, key_of(miss.frame.f_code), *map(shadowed_parts, module.modules())]
        try:
            return Shelf(self._options, [*parts, *model]), ""
        except Unkept as error:
            return None, str(error)

    def trace(self, miss: Miss, *, in_a_child: bool = False) -> Outcome:
        frame, log, (shelf, obstacle) = miss.frame, BreakLog(), self._shelf(miss)
        self._outermost += [miss] * miss.is_outermost
        try:
            with (
                recording(frame.f_code) as recorded,
                traced_whole() if can_be_whole(miss.module) else contextlib.nullcontext(),
                without_recompile_limits(),
                dropping_weak_references(),
                results_remembered(),
                sizes_remembered(),
                stacks_remembered(),
                noting_warnings() as warned,
            ):
                answer = trace_with_sizes(frame, miss.trace, self._dynamic)
            graph, unseen = self._graphs[-1] if self._graphs else (None, None)
        finally:
            self._graphs.clear()  # Dynamo keeps the lists for good.
            self._outermost.clear()
        if (code := frames.code_of(answer)) is None:
            return Outcome(answer=answer, skipped=frames.skipping(answer), breaks=log.breaks())
        outcome = Outcome(trace := NewTrace(code, recorded, frame, graph), breaks=log.breaks())
        if shelf is None and not in_a_child:
            return replace(outcome, obstacle=obstacle)
        try:
            kept = Kept(_packed(trace, recorded, frame, outcome.breaks), warned)
        except UNSTORABLE as error:
            return replace(outcome, obstacle=str(error))
        if odd := [call.func for call, then in recorded.assumed if not _is_plain(call, then)]:
            unseen = getattr(odd[0], "__name__", str(odd[0]))
        if unseen or shelf is None:
            return replace(outcome, kept=kept, obstacle=UNSEEN.format(unseen) * bool(unseen))
        file = shelf.new_file(kept)
        shelf.make_room(self.taken)
        if graph is None:
            shelf.write(file.name, kept)
        return replace(outcome, kept=kept, file=file)


def _is_plain(call: "functools.partial[Any]", result: Any) -> bool:
    """Only then is a copy of the call the same call in another run."""
    values = result, *call.args, *call.keywords.values()
    return type(call.func) is not MethodType and all(type(value) in PLAIN for value in values)


def _packed(
    trace: NewTrace, recorded: Recording, frame: frames.Frame, breaks: Sequence[Break]
) -> bytes:
    """Without its graph."""
    assumed = {repr(call): (call, then) for call, then in recorded.assumed if _is_plain(call, then)}
    stored, sizes = trace.stored(lambda _graph: b""), sizes_seen(frame.f_code)
    return pickling.dumps(_Carried(stored, [*assumed.values()], sizes, breaks))
