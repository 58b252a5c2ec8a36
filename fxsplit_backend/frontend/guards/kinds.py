"""What each kind of Dynamo's guards looks at.

A guard's verdict is the same wherever its observations are. A kind that is not in `_OBSERVATIONS`
is evaluated by Dynamo on every call, and its trace is not saved.
"""

import operator
import reprlib
from collections import OrderedDict
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from fxsplit_backend._torch import guards
from fxsplit_backend._torch.guards import Guard, GuardSet
from fxsplit_backend._torch.sources import AttrSource, Source, Values

#: A function, and the arguments that follow the value. A source among them stands for its value.
Accessor = tuple[Any, ...]


class Observation(NamedTuple):
    """The result of some steps from the value of a source. `subject` names it, for a message.

    Its "{}" stand for the source, and for those in the steps. With "{now}", it is a statement.
    The guard asks for that very object if it is `by_identity`, and otherwise for an equal one.
    """

    subject: str
    source: Source | None
    steps: tuple[Accessor, ...] = ()
    by_identity: bool = False

    def of(self, values: Values) -> Any:
        value = None if self.source is None else values[self.source]
        for function, *rest in self.steps:
            value = function(value, *(values[r] if isinstance(r, Source) else r for r in rest))
        return value


class Layout(NamedTuple):
    """What Dynamo guards of a tensor. A size or a stride that may change is None."""

    kind: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    dispatch_keys: int
    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]


def layout_of(tensor: Any, sizes: tuple[Any, ...], strides: tuple[Any, ...]) -> Layout | type:
    """`sizes` and `strides` are those of the trace."""

    def fixed(numbers: Any, traced: tuple[Any, ...]) -> tuple[int | None, ...]:
        if len(numbers) != len(traced):
            return tuple(numbers)
        return tuple(None if t is None else n for n, t in zip(numbers, traced, strict=True))

    if not isinstance(tensor, torch.Tensor):
        return type(tensor)
    with torch._C.DisableTorchFunction():
        is_strided = tensor.layout is torch.strided
        numbers = fixed(tensor.shape, sizes), fixed(tensor.stride() if is_strided else (), strides)
        facts = tensor.dtype, tensor.device, tensor.requires_grad, guards.dispatch_keys(tensor)
    return Layout(type(tensor), *facts, *numbers)


def keys_in_order(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(dict.keys(mapping))


def keys_in_any_order(mapping: dict[Any, Any]) -> frozenset[Any]:
    return frozenset(dict.keys(mapping))


def positions_in_order(mapping: OrderedDict[Any, Any]) -> list[int]:
    """Where each key stands in the dict beneath, which `move_to_end` does not change."""
    positions = {key: position for position, key in enumerate(dict.keys(mapping))}
    return [positions[key] for key in OrderedDict.keys(mapping)]


def exists(value: Any) -> bool:
    return True


OWN_DICT: Accessor = object.__getattribute__, "__dict__"


class Observer:
    """Finds the observations of a trace's guards in one frame.

    `guarded_functions` gathers the functions whose code one of those guards looks at.
    """

    def __init__(self, whole: GuardSet, values: Values) -> None:
        self.whole, self.values = whole, values
        self.guarded_functions: set[FunctionType] = set()
        self._ordered: set[int] | None = None
        self._found: dict[int, list[Observation]] = {}

    def observations(self, guard: Guard) -> list[Observation] | None:
        """Of one of `whole`'s guards. None for a kind that only Dynamo can evaluate."""
        if id(guard) not in self._found and (observe := _OBSERVATIONS.get(guard.kind)):
            self._found[id(guard)] = observe(guard, self)
        return self._found.get(id(guard))

    def is_ordered(self, value: Any) -> bool:
        """Dynamo guards the order of a dict by whichever source it is reached."""
        if self._ordered is None:
            self._ordered = {id(self.values[source]) for source in self.whole.ordered}
        return id(value) in self._ordered


def _by(subject: str, *steps: Accessor, identity: bool = False) -> Callable[..., list[Observation]]:
    return lambda guard, _: [Observation(subject, guard.source, steps, identity)]


def _of_torch(subject: str, read: Callable[[], Any]) -> Callable[..., list[Observation]]:
    return lambda guard, _: [Observation(subject, None, ((lambda _: read(),),))]


_type = _by("the type of {}", (type,), identity=True)
_identity = _by("{}", identity=True)


def _code_of(function: Source, frame: Observer) -> list[Observation]:
    frame.guarded_functions.add(frame.values[function])
    return [
        Observation("the code of {}", function, ((getattr, "__code__"),)),
        Observation("the module of {}", function, ((getattr, "__globals__"),)),
    ]


def _function(guard: Guard, frame: Observer) -> list[Observation]:
    if type(frame.values[guard.source]) is FunctionType:
        return _code_of(guard.source, frame)
    return _identity(guard, frame)


def _value(guard: Guard, frame: Observer) -> list[Observation]:
    base: Any = getattr(guard.source, "base", None)
    is_code = type(frame.values[guard.source]) is CodeType
    if is_code and base is not None and type(frame.values[base]) is FunctionType:
        return _code_of(base, frame)
    return [Observation("{}", guard.source)]


def _length(guard: Guard, frame: Observer) -> list[Observation]:
    if isinstance(frame.values[guard.source], dict):
        return [Observation("the length of {}", guard.source, ((dict.__len__,),))]
    return [*_type(guard, frame), Observation("the length of {}", guard.source, ((len,),))]


def _remaining(guard: Guard, frame: Observer) -> list[Observation]:
    left = Observation("the length of {}", guard.source, ((operator.length_hint,),))
    return [*_type(guard, frame), left]


def _keys(guard: Guard, frame: Observer) -> list[Observation]:
    read = keys_in_order if frame.is_ordered(frame.values[guard.source]) else keys_in_any_order
    return [Observation("the set of keys of {}", guard.source, ((read,),))]


def _has(contains: Callable[..., bool], option: str, *before: Accessor) -> Callable[..., Any]:
    def observe(guard: Guard, frame: Observer) -> list[Observation]:
        key = guard.options[option]
        return [Observation(_whether(key), guard.source, (*before, (contains, key)))]

    return observe


def _whether(key: Any) -> str:
    return "{} {now} has " + reprlib.repr(key)


def _attribute(guard: Guard, frame: Observer) -> list[Observation]:
    owner, name = guard.attribute()
    if hasattr(frame.values[owner], name):
        return [Observation("{} {now} exists", AttrSource(owner, name), ((exists,),))]
    return [Observation(_whether(name), owner, ((hasattr, name),))]


def _same_object(guard: Guard, frame: Observer) -> list[Observation]:
    other = guard.options["source_b"]
    return [Observation("{} is {now} {}", guard.source, ((operator.is_, other),))]


def _tensor(guard: Guard, frame: Observer) -> list[Observation]:
    if guard.is_on_identity():
        return _identity(guard, frame)
    return [Observation("{}", guard.source, ((layout_of, *frame.whole.layout(guard.source)),))]


def _nothing(guard: Guard, frame: Observer) -> list[Observation]:
    return []


_OBSERVATIONS: dict[str, Callable[[Guard, Observer], list[Observation]]] = {
    "TYPE_MATCH": _type,
    **dict.fromkeys(("ID_MATCH", "FUNCTION_MATCH", "BUILTIN_MATCH"), _identity),
    **dict.fromkeys(("CLASS_MATCH", "MODULE_MATCH"), _identity),
    "CLOSURE_MATCH": _function,
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"), _value),
    "CONSTANT_SUBCLASS_MATCH": _value,
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), _length),
    "DICT_KEYS_MATCH": _keys,
    "DICT_VERSION": _by("{}", (dict.copy,)),
    "MAPPING_KEYS_CHECK": _by("the set of keys of {}", (list,)),
    "ORDERED_DICT_ORDER_MATCH": _by("the order of {}", (positions_in_order,)),
    "ORDERED_DICT_KEYS_MATCH": _by("the order of {}", (OrderedDict.keys,), (list,)),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS"), _has(dict.__contains__, "key")),
    **dict.fromkeys(("SET_CONTAINS", "SET_NOT_CONTAINS"), _has(operator.contains, "key")),
    "NOT_PRESENT_IN_GENERIC_DICT": _has(dict.__contains__, "attr", OWN_DICT),
    "HASATTR": _attribute,
    "DUPLICATE_INPUT": _same_object,
    "TENSOR_MATCH": _tensor,
    **dict.fromkeys(
        ("NOT_NONE_MATCH", "WEAKREF_ALIVE"), _by("{} {now} exists", (operator.is_not, None))
    ),
    **dict.fromkeys(("TUPLE_ITERATOR_LEN", "LIST_REVERSEITERATOR_LEN"), _remaining),
    "RANGE_ITERATOR_MATCH": _value,
    "TORCH_FUNCTION_STATE": _of_torch(
        "the stack of torch function modes", lambda: tuple(map(type, guards.function_modes()))
    ),
    "DEFAULT_DEVICE": _of_torch("the default device", guards.default_device),
    "AUTOGRAD_SAVED_TENSORS_HOOKS": _of_torch(
        "the pair of hooks on saved tensors", guards.traceable_saved_tensors_hooks
    ),
    # The guard set itself has what these compare with, so they take nothing from a frame.
    **dict.fromkeys(("SHAPE_ENV", "GLOBAL_STATE", "GRAD_MODE", "DUAL_LEVEL"), _nothing),
    **dict.fromkeys(("DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE"), _nothing),
    **dict.fromkeys(("FUNCTORCH_STACK_MATCH", "FX_ANNOTATION", "FAKE_TENSOR_MATCH"), _nothing),
    "NO_TANGENT_MATCH": _nothing,
}
COMPARABLE = frozenset(_OBSERVATIONS)
