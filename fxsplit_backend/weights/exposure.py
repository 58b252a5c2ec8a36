"""Finds the weights that can be written while their marks stay on.

That is so if the memory is not torch's, or if something took a pointer before the mark was put on
and still has it: a NumPy array, a DLPack export, a slice of the storage, a running operator.
"""

import gc
from collections import Counter
from collections.abc import Sequence
from itertools import chain, filterfalse, starmap
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fxsplit_backend._torch import memory
from fxsplit_backend.locks import ForkSafeLock

ALIASED = "a NumPy array, a DLPack export or another alias can write it"

_KINDS = (Tensor, torch.nn.Parameter, UntypedStorage)

#: One search would take another's lists for the program's.
_lock = ForkSafeLock()


def foreign_memory(weight: Tensor) -> str | None:
    """Why the weight is exposed for as long as it has this storage, if it is."""
    is_shared = weight.is_cpu and weight.is_shared()
    is_own = memory.is_from_torchs_allocator(weight) and not is_shared
    if is_own or memory.is_from_a_checkpoint(weight) or memory.is_from_an_unshared_buffer(weight):
        return None
    if is_shared:
        return "it is in shared memory, where another process may write it"
    return "its memory belongs to NumPy, a mapped file or another library"


def holders(weight: Tensor) -> int:
    """How many things might have a pointer. Usually there is none, and no need to search."""
    return memory.storage_holders(weight) + memory.tensor_holders(weight)


def aliased(weights: Sequence[Tensor]) -> list[bool]:
    """For each weight, whether one of its holders does have a pointer, as far as we can tell.

    Counts cannot tell those from a kept `state_dict()` or an autograd graph, which are common and
    harmless. So this searches Python's objects, which takes tenths of a second.
    """
    with _lock():
        tensors, exposed = _search(set(map(memory.storage_id, weights)))
        exposed |= _exported(tensors) | _unlisted(tensors, weights)
        found = set(map(id, tensors))  # After `gc.freeze()` the search finds nothing.
        return [memory.storage_id(w) in exposed or id(w) not in found for w in weights]


def _search(storages: set[int | None]) -> tuple[tuple[Tensor, ...], set[int | None]]:
    """The tensors on these storages, and those of the storages that have a slice."""
    things = [thing for thing in _referrers(_KINDS) if type(thing) in _KINDS]
    tensors = [t for t in things if isinstance(t, Tensor) and memory.storage_id(t) in storages]
    owners = {word for s in things if isinstance(s, UntypedStorage) for word in memory.owner_of(s)}
    return tuple(tensors), storages & owners


def _exported(tensors: tuple[Tensor, ...]) -> set[int | None]:
    """DLPack holds the tensor itself, and refuses one that autograd may be holding."""
    views = Counter(id(memory.base(tensor)) for tensor in tensors)
    held = (t for t in tensors if memory.tensor_holders(t) > views[id(t)])
    return {memory.storage_id(t) for t in held if not t.requires_grad}


def _unlisted(tensors: tuple[Tensor, ...], weights: Sequence[Tensor]) -> set[int | None]:
    """No dict, list or object has the tensor behind a NumPy array, nor a `w.data` being written.

    Tuples do not count, since a call's arguments are one.
    """
    known = {*map(id, weights), *(id(memory.base(tensor)) for tensor in tensors)}
    others = tuple(tensor for tensor in tensors if id(tensor) not in known)
    listed = set(map(id, gc.get_referents(*_referrers(others)))) if others else set()
    return {memory.storage_id(tensor) for tensor in others if id(tensor) not in listed}


def _referrers(things: tuple[Any, ...]) -> list[Any]:
    """Except tuples. No bytecode runs, and so no other thread, until we have let go of those:
    `tuple(generator)` raises a `SystemError` if anything else holds the tuple that it is filling.
    """
    found = chain.from_iterable(starmap(gc.get_referrers, [things]))
    return list(filterfalse(tuple.__instancecheck__, found))
