"""A trace: the bytecode that Dynamo made of a frame, the graph that it calls, and its guards."""

import abc
import copy
import dataclasses
import dis
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from fxsplit_backend._torch import frames, pickling
from fxsplit_backend._torch.recording import Recording
from fxsplit_backend.assembly import as_dynamo_calls_it
from fxsplit_backend.frontend.guards import Guards, StoredGuards
from fxsplit_backend.frontend.guards.code import digest
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.storage.graphs import Shelve, dump_graph

#: How the names of some of Dynamo's globals begin.
_GRAPH, _MODULE = "__compiled_fn", "__import_"
_CONTINUATION = "__resume_at", "__comprehension"

FrameKey = tuple[str, str]


def key_of(code: CodeType) -> FrameKey:
    return code.co_qualname, digest(code)


@dataclass(frozen=True)
class StoredTrace:
    """`globals` has those of Dynamo's that the code, its continuations or the guards use."""

    code: CodeType
    globals: dict[str, Any]
    guards: StoredGuards
    graph: bytes | None


@dataclass(frozen=True)
class _Continuation:
    """The function that goes on after a graph break. One with cells is made anew for each call."""

    code: CodeType

    def function(self, scope: dict[str, Any]) -> Callable[..., Any]:
        if not self.code.co_freevars:
            return FunctionType(self.code, scope)

        def make(cells: Any) -> FunctionType:
            return FunctionType(self.code, scope, None, None, cells)

        frames.pass_over(make)
        return make


class Trace(abc.ABC):
    """`graph` is None if it has none, or has not needed it yet.

    Code with no graph break needs no hook on frames, so it has a `shortcut` once it has run: its
    guards, and a function to call in its frame's place.
    """

    graph: CompiledGraph | None = None
    shortcut: tuple[Guards, Callable[..., Any]] | None = None

    @abc.abstractmethod
    def stored(self, shelve: Shelve) -> StoredTrace:
        """Raises PicklingError, with the reason, if it cannot be stored."""

    @abc.abstractmethod
    def _guards_for(self, frame: frames.Frame) -> Guards: ...

    @abc.abstractmethod
    def _code_for(self, frame: frames.Frame) -> CodeType: ...

    def why_not(self, frame: frames.Frame) -> str:
        return self._guards_for(frame).why_not(frame)

    def fits(self, frame: frames.Frame) -> bool:
        guards = self._guards_for(frame)
        return guards.adopt(frame) and guards.fits(frame.f_locals)

    def answer(self, frame: frames.Frame) -> frames.Answer:
        """For Dynamo's cache, which may outlive the model, and so holds nothing of it."""
        guards, code = self._guards_for(frame), self._code_for(frame)
        weak = weakref.ref(guards)

        def fits(arguments: dict[str, Any]) -> bool:
            alive = weak()
            return alive is not None and alive.fits(arguments)

        is_whole = self.graph is not None and self.graph.captured.graph_break is None
        if is_whole and not code.co_freevars:
            self.shortcut = guards, FunctionType(code, frame.f_globals)
        return frames.with_code(frame, code, fits)

    def for_a_copy(self) -> "Trace":
        return copy.copy(self)


class NewTrace(Trace):
    """One that Dynamo has just made of `frame`."""

    def __init__(
        self, code: CodeType, recording: Recording, frame: frames.Frame, graph: CompiledGraph | None
    ) -> None:
        self.graph, self._code, self._scope = graph, code, frame.f_globals
        self._guards, self._added = Guards.of(recording, frame, code), recording.added

    def _guards_for(self, frame: frames.Frame) -> Guards:
        return self._guards

    def _code_for(self, frame: frames.Frame) -> CodeType:
        return self._code

    def stored(self, shelve: Shelve) -> StoredTrace:
        guards = self._guards.stored
        if guards.facts.obstacle is not None:
            raise pickle.PicklingError(guards.facts.obstacle)
        pending, found = [*_globals_of(self._code), *sorted(guards.globals())], dict[str, Any]()
        for name in pending:
            if (name in self._added or name.startswith(_MODULE)) and name not in found:
                found[name] = portable = _portable(name, self._scope[name])
                pending += _globals_of(portable.code) if isinstance(portable, _Continuation) else ()
        graph = None
        if any(name.startswith(_GRAPH) for name in _globals_of(self._code)):
            if self.graph is None or self.graph.captured.convention is None:
                raise pickle.PicklingError(
                    "its graph takes gradients or a tensor subclass, or writes through an alias"
                )
            graph = dump_graph(self.graph, shelve)
        return StoredTrace(self._code, found, guards, graph)


def _globals_of(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_of(instruction.argval)


def _portable(name: str, value: Any) -> Any:
    """Only what is pickled by its name will do, since a copy would not follow later changes."""
    if name.startswith(_GRAPH):
        return None
    if name.startswith(_CONTINUATION):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _Continuation(next((c for c in cells if isinstance(c, CodeType)), value.__code__))
    if type(value) is dict and str(value.get("__name__")).startswith("namedtuple_"):
        return value  # The globals of its `__new__`, which nothing else can reach.
    portable = pickling.Namespace.of(value)
    if pickling.Namespace.resolve(pickling.loads(pickling.dumps(portable))) is not value:
        raise pickle.PicklingError(f"it refers to a {type(value).__name__} that has no name")
    return portable


class LoadedTrace(Trace):
    """One from a file. `load_graph` is called when it first fits a frame."""

    def __init__(self, stored: StoredTrace, load_graph: Callable[[bytes], CompiledGraph]) -> None:
        self._stored, self._load_graph = stored, load_graph
        self._guards: Guards | None = None
        #: Other traces have globals of the same names, and Dynamo deletes each with its own.
        self._suffix = f"_{uuid.uuid4().hex}"

    def _guards_for(self, frame: frames.Frame) -> Guards:
        if self._guards is None:
            scope, names = frame.f_globals, self._own_names()
            self._guards = Guards(self._stored.guards.with_globals_renamed(names), scope)
            for name, own_name in names.items():
                scope[own_name] = self._value(name, scope)
                weakref.finalize(self._guards, scope.pop, own_name, None).atexit = False
        return self._guards

    def why_not(self, frame: frames.Frame) -> str:
        return super().why_not(frame).replace(self._suffix, "")

    def for_a_copy(self) -> Trace:
        return copy.copy(self) if self._guards else LoadedTrace(self._stored, self._load_graph)

    def _own_names(self) -> dict[str, str]:
        return {name: name + self._suffix for name in self._stored.globals}

    def _value(self, name: str, scope: dict[str, Any]) -> Any:
        value = self._stored.globals[name]
        if isinstance(value, _Continuation):
            return value.function(scope)
        return pickling.Namespace.resolve(value)

    def _code_for(self, frame: frames.Frame) -> CodeType:
        stored, scope = self._stored, frame.f_globals
        if stored.graph is not None:
            self.graph = self.graph or self._load_graph(stored.graph)
            graphs = (own for name, own in self._own_names().items() if name.startswith(_GRAPH))
            scope.update(dict.fromkeys(graphs, as_dynamo_calls_it(self.graph)))
        inner = [c for c in stored.code.co_consts if isinstance(c, CodeType)]
        inner += [v.code for v in stored.globals.values() if isinstance(v, _Continuation)]
        for name in stored.globals.keys() & {name for code in inner for name in _globals_of(code)}:
            scope.setdefault(name, self._value(name, scope))
        return _renamed(stored.code, self._own_names())

    def stored(self, shelve: Shelve) -> StoredTrace:
        if self._stored.graph is None:
            return self._stored
        self.graph = self.graph or self._load_graph(self._stored.graph)
        return dataclasses.replace(self._stored, graph=dump_graph(self.graph, shelve))


def _renamed(code: CodeType, names: Mapping[str, str]) -> CodeType:
    return code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))
