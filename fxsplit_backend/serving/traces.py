"""A trace: the bytecode that Dynamo made of a frame, the graph that it calls, and its guards."""

import abc
import contextlib
import copy
import dataclasses
import pickle
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from fxsplit_backend._torch import frames
from fxsplit_backend._torch.recording import Recording
from fxsplit_backend.assembly import as_dynamo_calls_it
from fxsplit_backend.frontend.bytecode import Bytecode
from fxsplit_backend.frontend.guards import Guards, StoredGuards
from fxsplit_backend.runtime.graph import CompiledGraph

Dump = Callable[[CompiledGraph], bytes]


@dataclass(frozen=True)
class StoredTrace:
    bytecode: Bytecode
    guards: StoredGuards
    graph: bytes | None


class Trace(abc.ABC):
    """`graph` is None if it has none, or has not needed it yet.

    Code with no graph break needs no hook on frames, so it has a `shortcut` once it has run: its
    guards, and a function to call in its frame's place.
    """

    graph: CompiledGraph | None = None
    shortcut: tuple[Guards, Callable[..., Any]] | None = None
    has_a_break = False

    @abc.abstractmethod
    def stored(self, dump: Dump) -> StoredTrace:
        """Raises PicklingError, with the reason, if it cannot be stored."""

    @abc.abstractmethod
    def _guards_for(self, frame: frames.Frame) -> Guards: ...

    @abc.abstractmethod
    def _code_for(self, frame: frames.Frame) -> CodeType: ...

    def why_not(self, frame: frames.Frame) -> str:
        return self._guards_for(frame).why_not(frame)

    def adopt(self, frame: frames.Frame) -> bool:
        """The part of `fits` that is slow, once: see `Guards.adopt`."""
        return self._guards_for(frame).adopt(frame)

    def fits(self, frame: frames.Frame) -> bool:
        return self.adopt(frame) and self._guards_for(frame).fits(frame.f_locals)

    def answer(self, frame: frames.Frame) -> frames.Answer:
        """For Dynamo's cache, which may outlive the model, and so holds nothing of it."""
        guards, code = self._guards_for(frame), self._code_for(frame)
        weak = weakref.ref(guards)

        def fits(arguments: dict[str, Any]) -> bool:
            alive = weak()
            return alive is not None and alive.fits(arguments)

        if self._is_whole(code):
            self.shortcut = guards, frames.outside_the_hook(code, frame.f_globals)
        else:
            self.has_a_break = True
        return frames.with_code(frame, code, fits)

    def _is_whole(self, code: CodeType) -> bool:
        has_no_break = self.graph is not None and self.graph.captured.graph_break is None
        return has_no_break and not code.co_freevars

    def for_a_copy(self) -> "Trace":
        return copy.copy(self)


class NewTrace(Trace):
    """One that Dynamo has just made of `frame`."""

    def __init__(
        self, code: CodeType, recording: Recording, frame: frames.Frame, graph: CompiledGraph | None
    ) -> None:
        self.graph, self._code, self._scope = graph, code, frame.f_globals
        self._guards = Guards.of(recording, frame, code, has_shortcut=self._is_whole(code))
        self._added = recording.added

    def _guards_for(self, frame: frames.Frame) -> Guards:
        return self._guards

    def _code_for(self, frame: frames.Frame) -> CodeType:
        return self._code

    def stored(self, dump: Dump) -> StoredTrace:
        guards = self._guards.stored
        if guards.facts.obstacle is not None:
            raise pickle.PicklingError(guards.facts.obstacle)
        bytecode, graph = Bytecode.of(self._code, self._scope, self._added, guards.globals()), None
        if bytecode.calls_a_graph():
            if self.graph is None or self.graph.captured.convention is None:
                raise pickle.PicklingError(
                    "its graph takes gradients or a tensor subclass, or writes through an alias"
                )
            graph = dump(self.graph)
        return StoredTrace(bytecode, guards, graph)


class _Stopped(BaseException):
    pass


def _stop(*args: Any) -> None:
    raise _Stopped(*args)


class LoadedTrace(Trace):
    """One from a file. `load_graph` is called by `prepare`, or when it first fits a frame."""

    def __init__(self, stored: StoredTrace, load_graph: Callable[[bytes], CompiledGraph]) -> None:
        self._stored, self._load_graph = stored, load_graph
        self._guards: Guards | None = None
        #: Other traces have globals of the same names, and Dynamo deletes each with its own.
        self._suffix = f"_{uuid.uuid4().hex}"
        self._renamed = stored.guards.with_globals_renamed(stored.bytecode.names(self._suffix))

    def prepare(self) -> None:
        """Loads the graph ahead of the first call. That starts no engine."""
        # The program may yet register an operator or a class that the graph uses.
        with contextlib.suppress(ImportError, AttributeError):
            self.load()

    def load(self) -> None:
        if self._stored.graph is not None:
            self.graph = self.graph or self._load_graph(self._stored.graph)

    def _guards_for(self, frame: frames.Frame) -> Guards:
        if self._guards is None:
            scope, names = frame.f_globals, self._stored.bytecode.names(self._suffix)
            self._guards = Guards(self._renamed, scope)
            for name, own_name in names.items():
                scope[own_name] = self._stored.bytecode.value(name, scope)
                weakref.finalize(self._guards, scope.pop, own_name, None).atexit = False
        return self._guards

    def why_not(self, frame: frames.Frame) -> str:
        return super().why_not(frame).replace(self._suffix, "")

    def for_a_copy(self) -> Trace:
        return copy.copy(self) if self._guards else type(self)(self._stored, self._load_graph)

    def arguments_of_graph(self, frame: frames.Frame) -> Sequence[Any]:
        """For a frame that it fits. Only the code that gathers them runs, which has no effects."""
        self._guards_for(frame)
        scope = dict(frame.f_globals)
        code = self._stored.bytecode.link(scope, self._suffix, _stop)
        try:
            frames.run(code, scope, frame.f_locals)
        except _Stopped as stopped:
            return stopped.args
        raise AssertionError("the trace has not called its graph")

    def _code_for(self, frame: frames.Frame) -> CodeType:
        self.load()
        function = self.graph and as_dynamo_calls_it(self.graph)
        return self._stored.bytecode.link(frame.f_globals, self._suffix, function)

    def stored(self, dump: Dump) -> StoredTrace:
        self.load()
        return dataclasses.replace(self._stored, graph=dump(self.graph) if self.graph else None)
