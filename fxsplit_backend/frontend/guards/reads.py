"""Breaks the guards on a model and on globals down into single reads, for a `Watch` to repeat."""

import enum
import gc
import operator
from collections.abc import Callable, Collection, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from fxsplit_backend._torch import sources
from fxsplit_backend._torch.guards import Guard
from fxsplit_backend._torch.sources import Source
from fxsplit_backend.frontend.guards import kinds
from fxsplit_backend.frontend.guards.describe import PLAIN
from fxsplit_backend.frontend.guards.kinds import Observation, Observer

#: The kinds that a watch may stand in for. The generated test compares each with Dynamo's verdict.
WATCHED = frozenset(
    """TYPE_MATCH ID_MATCH FUNCTION_MATCH BUILTIN_MATCH CLASS_MATCH MODULE_MATCH CLOSURE_MATCH
    CONSTANT_MATCH EQUALS_MATCH SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT DICT_KEYS_MATCH
    DICT_CONTAINS DICT_NOT_CONTAINS NOT_PRESENT_IN_GENERIC_DICT HASATTR DUPLICATE_INPUT
    TENSOR_MATCH""".split()  # noqa: SIM905
)
_VALUES = PLAIN | {torch.dtype, torch.device, torch.layout, torch.memory_format, range}
_IMMUTABLE_TYPE = 1 << 8


def _item(mapping: dict[Any, Any], key: Any) -> Any:
    if not dict.__contains__(mapping, key):
        raise KeyError(key)
    return dict.__getitem__(mapping, key)


def _key(mapping: dict[Any, Any], position: int) -> Any:
    return kinds.keys_in_order(mapping)[position]


def _class_dict(kind: type) -> dict[str, Any]:
    """A class shows its own dict only to the collector."""
    [own] = gc.get_referents(type.__getattribute__(kind, "__dict__"))
    return own


#: The results of these change only with the dict that is their first operand.
OF_DICTS = frozenset(
    {_item, _key, dict.__contains__, dict.__len__, kinds.keys_in_order, kinds.keys_in_any_order}
)


def is_fixed(function: Callable[..., Any], operands: Sequence[Any]) -> bool:
    """Whether a read has the same result for as long as it has the same operands."""
    kind = type(operands[0])
    if function is type:
        return bool(kind.__flags__ & _IMMUTABLE_TYPE) and kind is not ModuleType
    if function is getattr:
        return kind is type(is_fixed) and operands[1] in ("__globals__", "__closure__")
    if function is vars:
        return kind is ModuleType
    if function is len:
        return kind is tuple
    return function in (tuple.__getitem__, operator.is_, kinds.exists, _class_dict)


def same(one: Any, other: Any) -> bool:
    """Whether no guard could tell them apart."""
    kind = type(one)
    if one is other or kind is not type(other):
        return one is other
    if kind in (tuple, torch.Size, kinds.Layout):
        return len(one) == len(other) and all(map(same, one, other))
    if kind in (float, complex):  # For NaN and -0.0.
        return repr(one) == repr(other)
    return (kind in _VALUES or kind is frozenset) and bool(one == other)


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_immutable, value))
    return type(value) in _VALUES or isinstance(value, type | CodeType | enum.Enum)


class Read(NamedTuple):
    """A call of `function` with the values at some earlier places. Without one, a constant."""

    function: Callable[..., Any] | None
    operands: Any


class Reads(NamedTuple):
    """Place 0 is the model. Where the `observed` places have their values, the guards hold.

    `sources` has the source that each guard's place is about, for a message.
    """

    reads: Sequence[Read]
    observed: dict[int, Any]
    sources: dict[int, Source]

    def difference(self, model: Any) -> int | None:
        """Repeats the reads, and returns the first place that fails or has another value."""
        values, observed = list[Any](), self.observed
        for place, (function, operands) in enumerate(self.reads):
            try:
                value = function(*[values[p] for p in operands]) if function else operands
            except Exception:  # A read may be any property.
                return place
            values.append(value if place else model)
            if place in observed and not same(values[place], observed[place]):
                return place
        return None

    def observes_as(self, other: "Reads") -> bool:
        ours, theirs = self.observed, other.observed
        return ours.keys() == theirs.keys() and all(same(ours[p], theirs[p]) for p in ours)

    def leading_to(self, places: Collection[int]) -> "Reads":
        """Drops the reads that these places do not need."""
        kept = {old: new for new, old in enumerate(sorted(_needed_for(places, self.reads)))}
        reads = [
            Read(function, tuple(map(kept.get, operands)) if function else operands)
            for function, operands in map(self.reads.__getitem__, kept)
        ]
        observed = {kept[p]: value for p, value in self.observed.items() if p in kept}
        return Reads(reads, observed, {kept[p]: s for p, s in self.sources.items() if p in kept})


def _needed_for(places: Collection[int], reads: Sequence[Read]) -> set[int]:
    needed = {0, *places}
    for place in reversed(range(len(reads))):
        if place in needed and reads[place].function is not None:
            needed.update(reads[place].operands)
    return needed


class _Unwatchable(Exception):
    pass


def split(frame: Observer, distinct: Collection[int]) -> tuple[Reads, list[Guard]]:
    """The reads of the guards that can be watched, and the other guards.

    Those that `distinct` numbers are among the others: their tensors must differ from arguments.
    """
    reader, others = _Reader(frame), []
    for number, guard in enumerate(frame.whole.guards):
        if guard.kind not in WATCHED or number in distinct or not reader.add(guard):
            others.append(guard)
    return reader.result(), others


class _Reader:
    def __init__(self, frame: Observer) -> None:
        self._frame = frame
        self._reads, self._values = [Read(None, None)], [frame.values.arguments["self"]]
        self._places: dict[Any, int] = {}
        self._observed: dict[int, Source] = {}
        self._implied: dict[int, list[int]] = {}

    def add(self, guard: Guard) -> bool:
        try:
            found = self._frame.observations(guard) or ()
            self._observed |= {self._observation(each): guard.source for each in found}
        except _Unwatchable:
            return False
        return True

    def result(self) -> Reads:
        """Without the reads that lead only to other guards."""
        needed = _needed_for(self._observed, self._reads)
        implied = (each for place in needed for each in self._implied.get(place, ()))
        observed = {place: self._values[place] for place in (*self._observed, *implied)}
        return Reads(self._reads, observed, self._observed).leading_to(observed)

    def _observation(self, observation: Observation) -> int:
        assert observation.source is not None
        place = self._source(observation.source)
        for function, *rest in observation.steps:
            if function is hasattr and _is_plainly_absent(self._values[place], *rest):
                place = self._absence(place, self._operand(*rest))
            else:
                place = self._read(function, place, *map(self._operand, rest))
        value = self._values[place]
        if not (observation.steps or observation.by_identity or is_immutable(value)):
            raise _Unwatchable
        if type(value) is kinds.Layout and value.kind not in (torch.Tensor, torch.nn.Parameter):
            raise _Unwatchable
        return place

    def _absence(self, module: int, name: int) -> int:
        """Asking a layer would raise an exception. Its class and its dicts tell the same."""
        kind = self._read(type, module)
        own = self._read(kinds.OWN_DICT[0], module, self._operand("__dict__"))
        tables = [self._read(_item, own, self._operand(table)) for table in _TABLES]
        place, *others = (self._read(dict.__contains__, each, name) for each in (own, *tables))
        lookups = [self._read(getattr, kind, self._operand(lookup)) for lookup in _LOOKUPS]
        self._implied[place] = [kind, self._read(hasattr, kind, name), *lookups, *others]
        return place

    def _operand(self, value: Any) -> int:
        if isinstance(value, Source):
            return self._source(value)
        if (key := (None, value if type(value) is str else id(value))) not in self._places:
            self._places[key] = self._append(Read(None, value), value)
        return self._places[key]

    def _append(self, read: Read, value: Any) -> int:
        self._reads.append(read)
        self._values.append(value)
        return len(self._reads) - 1

    def _read(self, function: Callable[..., Any], *places: int) -> int:
        if (read := Read(function, places)) not in self._places:
            operands = [self._values[place] for place in places]
            try:
                value = function(*operands)
                is_told = function in OF_DICTS or function is kinds.layout_of
                is_steady = is_told or function(*operands) is value  # A method is made anew.
            except Exception as error:  # It may be any property.
                raise _Unwatchable from error
            if not is_steady:
                raise _Unwatchable
            place = self._places[read] = self._append(read, value)
            if isinstance(value, dict) and self._frame.is_ordered(value):
                self._implied[place] = [self._read(f, place) for f in (type, kinds.keys_in_order)]
        return self._places[read]

    def _source(self, source: Source) -> int:
        if source not in self._places:
            place = self._follow(source, type(source).__name__)
            value, guarded = self._values[place], self._frame.values[source]
            # Otherwise another thread has changed it since Dynamo read it.
            if not same(value, guarded) and type(source).__name__ != "TypeDictSource":
                raise _Unwatchable
            self._places[source] = place
        return self._places[source]

    def _follow(self, source: Any, kind: str) -> int:
        """Reads what the accessor of Dynamo's guard reads."""
        if kind == "LocalSource" and source.local_name == "self":
            return 0
        if kind == "GlobalSource":
            scope = self._operand(self._frame.values.scope)
            return self._read(_item, scope, self._operand(source.global_name))
        if not hasattr(source, "base"):
            raise _Unwatchable
        base = self._source(source.base)
        owner = self._values[base]
        if kind in _WRAPPERS:
            return base
        if kind in _ATTRIBUTES:
            return self._attribute(base, _ATTRIBUTES[kind] or source.member)
        if kind in _FUNCTIONS:
            return self._read(_FUNCTIONS[kind], base)
        if isinstance(source, sources.ITEMS):
            return self._read(_item, base, self._operand(source.index))
        if kind == "ConstDictKeySource":
            return self._read(_key, base, self._operand(source.index))
        if kind == "GetItemSource" and type(owner) in (list, tuple) and not source.index_is_slice:
            return self._read(type(owner).__getitem__, base, self._operand(source.index))
        if kind == "DefaultsSource":
            defaults, read = self._attribute(base, source.field), tuple.__getitem__
            return self._read(
                _item if source.is_kw else read, defaults, self._operand(source.idx_key)
            )
        raise _Unwatchable

    def _attribute(self, base: int, name: str) -> int:
        """Dynamo looks in a layer's dicts itself. For a Python module that comes to the same."""
        module, key = self._values[base], self._operand(name)
        if type(module) is ModuleType and name in vars(module) and not hasattr(ModuleType, name):
            self._implied[base] = [self._read(type, base)]
            return self._read(_item, self._read(vars, base), key)
        if isinstance(module, torch.nn.Module):
            own = self._read(kinds.OWN_DICT[0], base, self._operand("__dict__"))
            if name == "__dict__":
                return own
            if name in self._values[own]:
                return self._read(_item, own, key)
            if any(name in self._values[own].get(table, ()) for table in _TABLES):
                raise _Unwatchable
        return self._read(getattr, base, key)


def _is_plainly_absent(owner: Any, name: str) -> bool:
    """Whether it is a module that lacks the attribute, and looks for it as torch's modules do."""
    kind, usual = type(owner), torch.nn.Module
    if not issubclass(kind, usual) or hasattr(kind, name) or hasattr(owner, name):
        return False
    has_plain_tables = all(type(vars(owner).get(table)) is dict for table in _TABLES)
    return has_plain_tables and all(getattr(kind, f) is getattr(usual, f) for f in _LOOKUPS)


_TABLES, _LOOKUPS = ("_parameters", "_buffers", "_modules"), ("__getattr__", "__getattribute__")
_WRAPPERS = ("UnspecializedNNModuleSource", "UnspecializedBuiltinNNModuleSource")
_FUNCTIONS: dict[str, Callable[..., Any]] = {"TypeSource": type, "TypeDictSource": _class_dict}
#: The name of the attribute, where the source does not have it.
_ATTRIBUTES = {
    **dict.fromkeys(("AttrSource", "CellContentsSource", "UnspecializedParamBufferSource")),
    "TypeMROSource": "__mro__",
    "CodeSource": "__code__",
    "ClosureSource": "__closure__",
}
