"""Dynamo's guards of a trace, as steps and tests that mean the same in another process.

Guards share the beginnings of their paths, such as `L['self']._modules['encoder']`. Each distinct
part is one step, and a test says what a step has to give.
"""

import ast
import enum
import functools
import inspect
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from fxsplit_backend._torch import frames
from fxsplit_backend.serving.fingerprints import fingerprint, key_like, kind, layout


class When(enum.Enum):
    #: Reads the frame's arguments, on every call.
    ARGUMENT = enum.auto()
    #: The same, and gives a module, a class or a function, which is the same call after call.
    ANCHOR = enum.auto()
    #: Reads only anchors and globals, by ways that `Matcher` can watch for changes.
    STEADY = enum.auto()
    #: Uses a steady step, and still has to be taken on every call.
    MIXED = enum.auto()


class Step(NamedTuple):
    """`template` is Python over `L`, `G`, and a slot for each of the `operands`."""

    template: str
    operands: tuple[int, ...]
    when: When


@dataclass(frozen=True)
class Conditions:
    """`tests` has what some steps must give. The `tensors` among the arguments are all distinct.

    Tests of identity hold only in the process that traced, where `held` keeps their objects alive.
    """

    steps: Sequence[Step]
    tests: Mapping[int, Any]
    tensors: Sequence[int]
    modes: tuple[Any, ...]
    held: Sequence[Any] = ()

    def portable(self) -> "Conditions":
        tests = {i: t for i, t in self.tests.items() if self.steps[i].template not in _IDENTITIES}
        return Conditions(self.steps, tests, self.tensors, self.modes)

    def source(self, index: int) -> str:
        step = self.steps[index]
        return fill(step.template, [self.source(operand) for operand in step.operands])


def fill(template: str, operands: Sequence[str]) -> str:
    for place, operand in enumerate(operands):
        template = template.replace(_slot(place), operand)
    return template


def _slot(place: int) -> str:
    return f"_{place}_operand_"


@functools.cache
def names() -> dict[str, Any]:
    """What a template may use."""
    ours = {"kind": kind, "fingerprint": fingerprint, "key_like": key_like, "layout": layout}
    return {**frames.guard_functions(), **ours}


@functools.lru_cache(maxsize=8192)
def function_of(template: str, count: int) -> Callable[..., Any]:
    """Of `L`, `G` and the operands."""
    function: Callable[..., Any]
    function = eval(f"lambda L, G, {', '.join(map(_slot, range(count)))}: {template}", names())
    return function


_IDENTITIES = _OWN_ID, _TYPES_ID = f"id({_slot(0)})", f"id(type({_slot(0)}))"
_TEMPLATES = {
    "type": "kind({})",
    "identity": "fingerprint({})",
    "value": "fingerprint({})",
    "length": "len({})",
    "exists": "({}, True)[1]",
    "truth": "bool({})",
}
#: What is read off these stays, or is watched in another way than by an instance's dict.
_CONSTANT = (type, FunctionType, MethodType, CodeType, CellType, tuple, torch.Tensor, property)


def conditions_of(traced: frames.Traced, frame: frames.Frame) -> Conditions:
    """Before the frame runs. Raises for a guard that cannot be put in these terms."""
    reader = _Reader(frame)
    tests, tensors, held = {}, [], []
    guards = list(dict.fromkeys(traced.guards()))
    if not any("keys_getitem" in name for name in traced.code.co_names):
        guards = _by_key_in_registries(guards, reader)
    for guard in guards:
        index = reader.read(guard.source)
        template = _TEMPLATES.get(guard.aspect, f"layout({{}}, {guard.changing})")
        test = reader.add(template.format(_slot(0)), (index,))
        tests[test] = reader.values[test]
        if guard.aspect == "truth" and not tests[test]:
            raise ValueError(f"the guard {guard.source} does not hold by itself")
        if guard.aspect in ("identity", "type"):
            value, is_own = reader.values[index], guard.aspect == "identity"
            held.append(value if is_own else type(value))
            tests[reader.add(_OWN_ID if is_own else _TYPES_ID, (index,))] = id(held[-1])
        if guard.aspect == "layout" and reader.steps[index].when is When.ARGUMENT:
            tensors.append(index)
    return Conditions(reader.steps, tests, tensors, frames.modes(), held)


def _by_key_in_registries(guards: list[frames.Guard], reader: "_Reader") -> list[frames.Guard]:
    """The size and order of a global dict of classes depend on what the process has imported."""

    def is_a_class(key: Any) -> bool:
        return isinstance(key, type) or (isinstance(key, str) and key.startswith("<class '"))

    wholes = {g.source for g in guards if g.aspect in ("length", "value") and "L[" not in g.source}
    for source in sorted(whole for whole in wholes if "dict.keys(" not in whole):
        index = reader.read(source)
        if isinstance(found := reader.values[index], dict) and any(map(is_a_class, found)):
            by_key = [f"key_like({source}, {fingerprint(key)!r})" for key in found]
            places = re.compile(re.escape(f"list(dict.keys({source}))") + r"\[(\d+)\]")
            rewrite = functools.partial(places.sub, lambda m, by_key=by_key: by_key[int(m[1])])
            kept = (g for g in guards if g.source != source and not places.fullmatch(g.source))
            guards = [guard._replace(source=rewrite(guard.source)) for guard in kept]
    return guards


class _Reader:
    def __init__(self, frame: frames.Frame) -> None:
        self._scopes = frame.f_locals, frame.f_globals
        self.steps: list[Step] = []
        self.values: list[Any] = []
        self._by_source: dict[bytes, int] = {}
        self._by_template: dict[tuple[str, tuple[int, ...]], int] = {}

    def read(self, source: str) -> int:
        text = source.encode()  # The parser counts bytes.
        known = self._by_source.get(text)
        return self._read(text, ast.parse(text, mode="eval").body) if known is None else known

    def _read(self, text: bytes, node: ast.expr) -> int:
        source = text[node.col_offset : node.end_col_offset]
        if source not in self._by_source:
            parts = sorted(_operands(text, node), key=lambda part: part.col_offset)
            template, at = b"", node.col_offset
            for place, part in enumerate(parts):
                template += text[at : part.col_offset] + _slot(place).encode()
                at = part.end_col_offset or 0
            template += text[at : node.end_col_offset]
            operands = tuple(self._read(text, part) for part in parts)
            attribute = node.attr if isinstance(node, ast.Attribute) else None
            self._by_source[source] = self.add(f"({template.decode()})", operands, attribute)
        return self._by_source[source]

    def add(self, template: str, operands: tuple[int, ...], attribute: str | None = None) -> int:
        if (template, operands) not in self._by_template:
            given = [self.values[operand] for operand in operands]
            value = function_of(template, len(given))(*self._scopes, *given)
            whens = {self.steps[operand].when for operand in operands}
            if whens == {When.ARGUMENT} or template.startswith("(L["):
                when = When.ANCHOR if _lasts(value) else When.ARGUMENT
            elif whens <= {When.ANCHOR, When.STEADY} and all(
                _can_watch(x, attribute) for x in given
            ):
                when = When.STEADY
            else:
                when = When.MIXED
            self._by_template[template, operands] = len(self.steps)
            self.steps.append(Step(template, operands, when))
            self.values.append(value)
        return self._by_template[template, operands]


def _operands(text: bytes, node: ast.expr) -> list[ast.expr]:
    """The parts that depend on the frame. A method goes with its call, and a choice stays whole."""
    if isinstance(node, ast.BoolOp | ast.IfExp | ast.comprehension):
        return [part for part in ast.walk(node) if _is_root(part)]  # type: ignore[misc]
    if isinstance(node, ast.Subscript) and text.startswith(b"list(dict.keys(", node.col_offset):
        keys = node.value.args[0] if isinstance(node.value, ast.Call) else None
        if isinstance(keys, ast.Call):
            return keys.args  # The dict can be watched, and a list of its keys cannot.
    parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        parts[0] = node.func.value
    sources = ((part, text[part.col_offset : part.end_col_offset]) for part in parts)
    return [
        p for p, s in sources if not isinstance(p, ast.Constant) and (b"L['" in s or b"G['" in s)
    ]


def _is_root(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and getattr(node.value, "id", None) in ("L", "G")


def _lasts(thing: Any) -> bool:
    """A local function is a new one on each call."""
    if isinstance(thing, FunctionType):
        return "<" not in thing.__qualname__
    return isinstance(thing, torch.nn.Module | type | ModuleType)


def _can_watch(thing: Any, attribute: str | None) -> bool:
    """Only a dict shows cheaply that it has changed."""
    if attribute is None or isinstance(thing, _CONSTANT):
        return not isinstance(thing, list | set | deque)
    if attribute in ("__dict__", "__class__") or attribute in getattr(thing, "__dict__", ()):
        return True
    found = inspect.getattr_static(type(thing), attribute, property())
    return not inspect.isdatadescriptor(found)
