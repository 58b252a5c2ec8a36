"""Carries the bytecode that Dynamo made of a frame, with its globals, to another process."""

import dis
import pickle
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from fxsplit_backend._torch import frames, pickling
from fxsplit_backend.frontend.guards.code import digest

#: How the names of some of Dynamo's globals begin.
_GRAPH, _MODULE = "__compiled_fn", "__import_"
_CONTINUATION = "__resume_at", "__comprehension"

FrameKey = tuple[str, str]


def key_of(code: CodeType) -> FrameKey:
    """Names a function's code in a way that holds in every process."""
    return code.co_qualname, digest(code)


@dataclass(frozen=True)
class Bytecode:
    """A trace's code. `globals` has those of Dynamo's that it, its continuations or its guards use.

    Other traces have globals of the same names, so a loaded one puts a `suffix` on each.
    """

    code: CodeType
    globals: dict[str, Any]

    @staticmethod
    def of(
        code: CodeType, scope: Mapping[str, Any], added: Container[str], guarded: Iterable[str]
    ) -> "Bytecode":
        """`added` names what Dynamo put in `scope`, and `guarded` the globals that guards read.

        Raises PicklingError for a global that another process cannot have.
        """
        pending, found = [*_globals_of(code), *sorted(guarded)], dict[str, Any]()
        for name in pending:
            if (name in added or name.startswith(_MODULE)) and name not in found:
                found[name] = portable = _portable(name, scope[name])
                pending += _globals_of(portable.code) if isinstance(portable, _Continuation) else ()
        return Bytecode(code, found)

    def calls_a_graph(self) -> bool:
        return any(name.startswith(_GRAPH) for name in _globals_of(self.code))

    def names(self, suffix: str) -> dict[str, str]:
        """The name that each of its globals goes by in this process."""
        return {name: name + suffix for name in self.globals}

    def value(self, name: str, scope: dict[str, Any]) -> Any:
        """One of its globals, for frames with the globals `scope`. Its graph is None."""
        value = self.globals[name]
        if isinstance(value, _Continuation):
            return value.function(scope)
        return pickling.Namespace.resolve(value)

    def link(
        self, scope: dict[str, Any], suffix: str, graph: Callable[..., Any] | None
    ) -> CodeType:
        """Put its graph, and the globals of its inner code, in `scope`. Returns the code to run."""
        names = self.names(suffix)
        scope.update({names[name]: graph for name in names if name.startswith(_GRAPH)})
        inner = [c for c in self.code.co_consts if isinstance(c, CodeType)]
        inner += [v.code for v in self.globals.values() if isinstance(v, _Continuation)]
        for name in self.globals.keys() & {name for code in inner for name in _globals_of(code)}:
            scope.setdefault(name, self.value(name, scope))
        return self.code.replace(co_names=tuple(names.get(n, n) for n in self.code.co_names))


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


def _globals_of(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_of(instruction.argval)


def _portable(name: str, value: Any) -> Any:
    """A global as it is stored: by its name, since a copy would not follow later changes."""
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
