"""A trace: the bytecode that Dynamo made of a frame, the graph that it calls, and when it holds."""

import abc
import copy
import dis
import pickle
import re
import uuid
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from fxsplit_backend._torch import frames, pickling
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.serving.conditions import Conditions, conditions_of
from fxsplit_backend.serving.fingerprints import digest
from fxsplit_backend.serving.matcher import Matcher
from fxsplit_backend.storage.graphs import Shelve, as_dynamo_calls_it, dump_graph

#: The globals that Dynamo adds for its bytecode and its guards.
_DYNAMOS = re.compile(r"__\w*[^_]|\w*_\d+_c\d.*")
_GRAPH = "__compiled_fn"

FrameKey = tuple[str, str]


def key_of(code: CodeType) -> FrameKey:
    return code.co_qualname, digest(code)


@dataclass(frozen=True)
class StoredTrace:
    """`globals` has those of Dynamo's that the code, its continuations or the conditions use."""

    code: CodeType
    globals: dict[str, Any]
    conditions: Conditions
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

    Code with no graph break needs no hook on frames, so it has a `shortcut` once it has run: a test
    of its frame's locals, and a function to call in that frame's place.
    """

    graph: CompiledGraph | None = None
    shortcut: tuple[Callable[[dict[str, Any]], bool], Callable[..., Any]] | None = None
    _matcher: Matcher | None = None

    @abc.abstractmethod
    def stored(self, shelve: Shelve) -> StoredTrace:
        """Raises PicklingError, with the reason, if it cannot be stored."""

    @abc.abstractmethod
    def _new_matcher(self, frame: frames.Frame) -> Matcher | None: ...

    @abc.abstractmethod
    def _code_for(self, frame: frames.Frame) -> CodeType: ...

    def _matcher_for(self, frame: frames.Frame) -> Matcher | None:
        self._matcher = self._matcher or self._new_matcher(frame)
        return self._matcher

    def why_not(self, frame: frames.Frame) -> str:
        matcher = self._matcher_for(frame)
        return matcher.why_not(frame.f_locals) if matcher else "one of Dynamo's guards fails"

    def answer(self, frame: frames.Frame) -> frames.Answer | None:
        """Its code, if it fits the frame. Dynamo's cache may outlive the model, and so holds
        nothing of it."""
        if (own := self._matcher_for(frame)) is None or not own.fits(frame.f_locals):
            return None
        matcher = weakref.ref(own)

        def fits(arguments: dict[str, Any]) -> bool:
            alive = matcher()
            return alive is not None and alive.fits(arguments)

        code = self._code_for(frame)
        if self.graph is not None and self.graph.captured.graph_break is None:
            self.shortcut = (
                None if code.co_freevars else (fits, FunctionType(code, frame.f_globals))
            )
        return frames.with_code(code, fits)

    def for_a_copy(self) -> "Trace":
        """A matcher keeps alive the models that it has seen."""
        twin = copy.copy(self)
        twin._matcher = twin.shortcut = None
        return twin


class NewTrace(Trace):
    """One that Dynamo has made in this process. If it has no conditions, Dynamo's guards serve."""

    def __init__(self, traced: frames.Traced, frame: frames.Frame, graph: CompiledGraph | None):
        self.graph, self._code, self._scope = graph, traced.code, frame.f_globals
        self._conditions: Conditions | str
        try:
            self._conditions = conditions_of(traced, frame)
            if self.answer(frame) is None:
                raise ValueError(self.why_not(frame))
        except Exception as error:  # A guard is any Python, and the trace serves without this.
            self._conditions = f"one of its guards cannot be stored ({error!r})"
            self._matcher = None

    def _new_matcher(self, frame: frames.Frame) -> Matcher | None:
        if isinstance(self._conditions, str):
            return None
        return Matcher(self._conditions, self._scope, self._scope)

    def _code_for(self, frame: frames.Frame) -> CodeType:
        return self._code

    def stored(self, shelve: Shelve) -> StoredTrace:
        if isinstance(self._conditions, str):
            raise pickle.PicklingError(self._conditions)
        roots = (re.fullmatch(r"\(G\['(.*)'\]\)", step.template) for step in self._conditions.steps)
        pending, found = [*_globals_of(self._code), *(r[1] for r in roots if r)], dict[str, Any]()
        for name in pending:
            if _DYNAMOS.fullmatch(name) and name in self._scope and name not in found:
                found[name] = portable = _portable(name, self._scope[name])
                pending += _globals_of(portable.code) if isinstance(portable, _Continuation) else ()
        graph = None
        if any(name.startswith(_GRAPH) for name in _globals_of(self._code)):
            if self.graph is None or self.graph.captured.convention is None:
                raise pickle.PicklingError(
                    "its graph takes gradients or a tensor subclass, or writes through an alias"
                )
            graph = dump_graph(self.graph, shelve)
        return StoredTrace(self._code, found, self._conditions.portable(), graph)


def _globals_of(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_of(instruction.argval)


def _portable(name: str, value: Any) -> Any:
    if name.startswith(_GRAPH):
        return None
    if name.startswith("__resume_at"):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _Continuation(next((c for c in cells if isinstance(c, CodeType)), value.__code__))
    return pickling.Namespace.of(value)


class LoadedTrace(Trace):
    """One from a file. `load_graph` is called when it first fits a frame."""

    def __init__(self, stored: StoredTrace, load_graph: Callable[[bytes], CompiledGraph]) -> None:
        self._stored, self._load_graph = stored, load_graph

    def _new_matcher(self, frame: frames.Frame) -> Matcher:
        added = {name: self._value(name, frame) for name in self._stored.globals}
        return Matcher(self._stored.conditions, ChainMap(added, frame.f_globals), frame.f_globals)

    def _value(self, name: str, frame: frames.Frame) -> Any:
        value = self._stored.globals[name]
        if isinstance(value, _Continuation):
            return value.function(frame.f_globals)
        return pickling.Namespace.resolve(value)

    def _code_for(self, frame: frames.Frame) -> CodeType:
        stored, scope, suffix = self._stored, frame.f_globals, uuid.uuid4().hex
        if stored.graph is not None and self.graph is None:
            self.graph = self._load_graph(stored.graph)
        # Other traces have such names too, and Dynamo deletes each with its own.
        renamed = {n: f"{n}_{suffix}" for n in stored.code.co_names if n in stored.globals}
        for name, own_name in renamed.items():
            graph = self.graph if name.startswith(_GRAPH) else None
            scope[own_name] = as_dynamo_calls_it(graph) if graph else self._value(name, frame)
            weakref.finalize(self, scope.pop, own_name, None).atexit = False
        inner = [c for c in stored.code.co_consts if isinstance(c, CodeType)]
        inner += [v.code for v in stored.globals.values() if isinstance(v, _Continuation)]
        for name in stored.globals.keys() & {name for code in inner for name in _globals_of(code)}:
            scope.setdefault(name, self._value(name, frame))
        return _renamed(stored.code, renamed)

    def stored(self, shelve: Shelve) -> StoredTrace:
        stored = self._stored
        if stored.graph is None:
            return stored
        self.graph = self.graph or self._load_graph(stored.graph)
        graph = dump_graph(self.graph, shelve)
        return StoredTrace(stored.code, stored.globals, stored.conditions, graph)


def _renamed(code: CodeType, names: Mapping[str, str]) -> CodeType:
    return code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))
