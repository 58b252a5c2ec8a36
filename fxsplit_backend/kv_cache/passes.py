"""Has attention read a KV cache where it lies, and leaves the appending to the caller.

The engine gets the whole of a buffer with spare room, whose shape stays the same for dozens of
tokens, and a vector that says which position each of its places holds. The new key and value are
not in the buffer yet, so they join in at the place that will be theirs.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import ROOM, Caches, Port, Program
from fxsplit_backend.ir.rules.layers import matmul
from fxsplit_backend.ir.value import FLOAT, INT, Value, cast, constant, elementwise, in_order, where

_Users = dict[Value, list[Value | None]]
_IN_ORDER = (0, 1, 2, 3)
#: The input that has the rows.
_HOLDING = {"concat": -1, "where": 1, "take": 0}


def read_caches_in_place(program: Program, examples: Sequence[Any], *, plain: bool) -> None:
    """Unless `plain`, caches that have one length in the `examples` are taken to keep to one."""
    users = program.users()
    wholes = {v for v in program.results if _extends_a_cache(v, program, users)}
    readers = {whole: _readers(whole, users) for whole in wholes}
    groups: dict[Hashable, list[Value]] = {}
    for value in users:
        if _is_one_step(value, wholes):
            past = _unrepeated(value.inputs[1]).inputs[0]
            example = examples[past.attrs["position"]]
            sizes = past.shape[::2] if plain else (example.shape[::2], past.fixed_sizes[::2])
            masked = [mask.shape[3] for mask in value.inputs[4:]]
            groups.setdefault((example.dtype, sizes, *masked), []).append(value)
    for steps in groups.values():
        own = list(dict.fromkeys(_unrepeated(x) for step in steps for x in step.inputs[1:3]))
        if all(reader in steps for whole in own for reader in readers[whole]):
            _rewrite(program, sorted(own, key=program.results.index), set(steps))


def fills_a_cache(program: Program) -> bool:
    """Whether it returns the keys that it attends to, as the graph of a prompt or a step does."""
    keys = {_new_rows(value.inputs[1]) for value in program.values() if value.op == "attention"}
    return not keys.isdisjoint(map(_new_rows, program.results))


def _new_rows(x: Value) -> Value:
    """Before they were laid out, joined to a cache, or zeroed in their padding."""
    while x.op in shapes.RESHAPING or x.op in _HOLDING:
        x = x.inputs[_HOLDING.get(x.op, 0)]
    return x


def _extends_a_cache(result: Value, program: Program, users: _Users) -> bool:
    """By one position."""
    if result.op != "concat" or (past := result.inputs[0]).op != "input":
        return False
    given: Any = program.arguments[past.attrs["position"]]
    is_plain = given.order == program.result_ports[program.results.index(result)].order == _IN_ORDER
    is_a_step = given.is_cache and result.inputs[1].shape[2] == 1
    is_own = users[result].count(None) == 1 and shapes.is_fixed(past.shape[1::2])
    return is_plain and is_a_step and is_own


def _readers(value: Value, users: _Users) -> list[Value]:
    """Past the steps that repeat its heads."""
    found = []
    for user in users[value]:
        if user is not None and user.op in ("reshape", "expand") and None not in users[user]:
            found += _readers(user, users)
        elif user is not None and not (user.op == "dim" and value.op == "concat"):
            found.append(user)
    return found


def _unrepeated(x: Value) -> Value:
    """What `x` has each head of several times in a row, for grouped-query attention."""
    if x.op == "reshape" and (copies := x.inputs[0]).op == "expand":
        spread = copies.inputs[0]
        if spread.op == "reshape" and (whole := spread.inputs[0]).rank == x.rank == 4:
            front, back = whole.shape[:2], whole.shape[2:]
            repeats = spread.shape == (*front, 1, *back) and copies.shape[:2] == front
            if repeats and copies.shape[3:] == x.shape[2:] == back and x.shape[0] == front[0]:
                return whole
    return x


def _is_one_step(reader: Value, wholes: set[Value]) -> bool:
    if reader.op != "attention" or not _has_fixed_heads(reader):
        return False
    q, k, v, _, *mask = reader.inputs
    is_apart = not any(_source(x) in wholes for x in (q, *mask))
    return is_apart and wholes.issuperset(map(_unrepeated, (k, v)))


def _has_fixed_heads(attention: Value) -> bool:
    """So that `_by_key_heads` can join those that share a key."""
    q, k, v = attention.inputs[:3]
    keys, values = _unrepeated(k), _unrepeated(v)
    is_fixed = shapes.is_fixed((*q.shape[1:], keys.shape[1]))
    return is_fixed and keys.shape[1] == values.shape[1] and (k is keys or q.shape[2] == 1)


def _source(x: Value) -> Value:
    return _source(x.inputs[0]) if x.op in ("reshape", "expand") else x


def _rewrite(program: Program, wholes: list[Value], readers: set[Value]) -> None:
    pasts = [whole.inputs[0] for whole in wholes]
    positions = [past.attrs["position"] for past in pasts]
    first: Any = program.arguments[positions[0]]
    count = len(program.arguments)
    length = Value("input", (), INT, (), position=count)
    places = Value("input", (), INT, [None], position=count + 1)
    program.arguments += [
        Port(torch.int64, (), (), first.sizes[2]),
        Port(torch.int64, (ROOM,), (0,)),
    ]
    _read_sizes_elsewhere(program, wholes, length)
    for past, position in zip(pasts, positions, strict=True):
        port: Any = program.arguments[position]
        sizes = (*port.sizes[:2], ROOM, port.sizes[3])
        program.arguments[position] = dataclasses.replace(port, sizes=sizes)
        past.shape = (*past.shape[:2], places.shape[0], past.shape[3])

    indices = [program.results.index(whole) for whole in wholes]
    rows = [whole.inputs[1] for whole in wholes]
    rows = [shapes.reshape(row, [row.shape[0], math.prod(row.shape[1:])]) for row in rows]
    joined = shapes.concat(rows, 1)
    pairs = [
        p for p in zip(program.results, program.result_ports, strict=True) if p[0] not in wholes
    ]
    pairs.insert(0, (joined, Port(first.dtype, (first.sizes[0], joined.shape[1]), (0, 1))))
    program.results, program.result_ports = [v for v, _ in pairs], [port for _, port in pairs]
    program.caches.append(Caches(positions, indices))
    program.rewrite(lambda value: _attend(value, length, places) if value in readers else None)


def _read_sizes_elsewhere(program: Program, wholes: list[Value], length: Value) -> None:
    """A buffer's length is not its cache's, and the extended cache is never made."""
    values = program.values()
    sizes = in_order([*values, *(s for v in values for s in v.shape if isinstance(s, Value))])
    pasts = {whole.inputs[0] for whole in wholes}
    for size in sizes:
        if size.op == "dim" and ((source := size.inputs[0]) in pasts or source in wholes):
            if size.attrs["axis"] == 2:
                size.op, size.attrs = "add", {}
                size.inputs = length, cast(int(source not in pasts), INT)
            elif source not in pasts:
                size.inputs = source.inputs[:1]


def _attend(attention: Value, length: Value, places: Value) -> Value:
    q, added = _by_key_heads(attention)
    row = shapes.along(places, 3, 4)
    if added.shape[3] != 1:
        added = shapes.take(added, elementwise("maximum", places, 0), 3)
    added = where(row < 0, -math.inf, added)
    return _with_new_row(attention, q, added, elementwise("eq", row, length))


def _with_new_row(attention: Value, q: Value, added: Value, is_new: Value) -> Value:
    """Its keys and values are each made of a buffer, first, and a row, last."""
    (keys, *_, key), (values, *_, value) = (_unrepeated(x).inputs for x in attention.inputs[1:3])
    old, new = _scores(q, keys), _scores(q, key)
    weights = _softmax(where(is_new, new, old) * attention.inputs[3] + added)
    of_new = matmul(weights, shapes.reshape(cast(is_new, FLOAT), [1, 1, is_new.shape[3], 1]))
    if _unrepeated(attention.inputs[2]).op == "scatter":  # The old row there need not be zeros.
        weights = where(is_new, 0.0, weights)
    return shapes.reshape(matmul(weights, values) + of_new * value, attention.shape)


def spell_single_queries(attention: Value) -> Value | None:
    """As against an encoder's keys, or a static cache. A fused kernel would first repack them."""
    if attention.op != "attention" or not _has_fixed_heads(attention):
        return None
    keys, values = map(_unrepeated, attention.inputs[1:3])
    q, added = _by_key_heads(attention)
    if (place := _place_written(keys)) is not None and place is _place_written(values):
        is_new = elementwise("eq", shapes.along(shapes.count_to(keys.shape[2]), 3, 4), place)
        return _with_new_row(attention, q, added, is_new)
    if attention.shape[2] != 1:
        return None
    weights = _softmax(_scores(q, keys) * attention.inputs[3] + added)
    return shapes.reshape(matmul(weights, values), attention.shape)


def _place_written(cache: Value) -> Value | None:
    """If it is an input with a single position replaced, in all its heads."""
    if cache.op != "scatter" or (cache.attrs["axis"], cache.attrs["how"]) != (2, "none"):
        return None
    old, index, row = cache.inputs
    place = index.inputs[0] if index.op == "expand" else index
    is_whole_row = index.shape == row.shape == (*old.shape[:2], 1, old.shape[3])
    return place if old.op == "input" and is_whole_row and place.shape == (1, 1, 1, 1) else None


def _by_key_heads(attention: Value) -> list[Value]:
    """The query and the mask, with the heads that share a key as rows of one."""
    q, k, _, _, *mask = attention.inputs
    heads: Any = _unrepeated(k).shape[1]
    return [
        x
        if x.shape[1] in (1, heads)
        else shapes.reshape(x, [x.shape[0], heads, x.shape[1] // heads, x.shape[3]])
        for x in (q, mask[0] if mask else constant([[[[0.0]]]]))
    ]


def _scores(q: Value, keys: Value) -> Value:
    """Transposing the keys takes longer than reading them once for each of two queries."""
    if q.shape[2] not in (1, 2):
        return matmul(q, shapes.transpose(keys))
    columns = matmul(shapes.unsqueeze(keys, 2), shapes.unsqueeze(q, 4))
    return shapes.reshape(columns, columns.shape[:4])


def _softmax(scores: Value) -> Value:
    return Value("softmax", [scores], FLOAT, scores.shape, axis=3)
