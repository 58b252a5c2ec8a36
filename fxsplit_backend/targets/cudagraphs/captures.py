"""Decides which capture serves a call, and when to make another."""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsplit_backend._torch import cuda
from fxsplit_backend._torch.tracing import tracing, without_modes
from fxsplit_backend.errors import Declined, warn
from fxsplit_backend.graph.arguments import picker

#: Runs a piece on one call's arguments.
Run = Callable[[Sequence[Any]], Any]

#: Captures of one shape that read weights in place. One Dynamo graph can serve every block of a
#: model, each with weights of its own. Past this many, one more capture copies the weights in.
MAX_WEIGHT_SETS = 128


@dataclass
class _Shape:
    by_addresses: dict[Hashable, tuple[Run, list[weakref.ref[Any]]]] = field(default_factory=dict)
    made: int = 0
    copying: Run | None = None
    failure: str | None = None


class Captures:
    """`capture(args, in_place)` makes a graph that copies in all arguments but `in_place`.

    A capture holds no weight. It is replayed only for a call whose weights have its addresses, so
    it sees a weight that was written, and is passed over when one has moved. Of the `count`
    arguments, the weights have layouts that never change.
    """

    def __init__(
        self,
        capture: Callable[[Sequence[Any], Collection[int]], Run],
        count: int,
        weights: Sequence[int],
        max_shapes: int,
    ) -> None:
        self._capture, self._weights, self._max_shapes = capture, weights, max_shapes
        self._pick_weights = picker(weights)
        self._others = picker(sorted(set(range(count)).difference(weights)))
        self._shapes: dict[Hashable, _Shape] = {}

    def __call__(self, args: Sequence[Any]) -> Any:
        key = tuple(map(_signature, self._others(args)))
        addresses = cuda.addresses(self._pick_weights(args))
        run = self._find(key, addresses)
        if run is None:
            with tracing(), without_modes():  # The warm-up may compile; captures cannot overlap.
                run = self._find(key, addresses) or self._add(key, addresses, args)
        return run(args)

    def _find(self, key: Hashable, addresses: Hashable) -> Run | None:
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) >= self._max_shapes:
                raise Declined(f"it has met {self._max_shapes} other shapes, which is max_shapes")
            return None
        if found := shape.by_addresses.get(addresses):
            return found[0]
        if shape.failure is not None:
            raise Declined(f"its capture failed: {shape.failure}")
        return shape.copying

    def _add(self, key: Hashable, addresses: Hashable, args: Sequence[Any]) -> Run:
        self._forget_freed_weights()
        shape = self._shapes.setdefault(key, _Shape())
        in_place = shape.made < MAX_WEIGHT_SETS
        try:
            run = self._capture(args, frozenset(self._weights if in_place else ()))
        except Exception as error:
            # A capture stops the device, so it is not tried again on every call.
            shape.failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise
        if in_place:
            shape.made += 1
            storages = [weakref.ref(args[i].untyped_storage()) for i in self._weights]
            shape.by_addresses[addresses] = run, storages
        else:
            shape.copying = run
            warn(
                f"a cudagraphs piece has met its weights at {MAX_WEIGHT_SETS} addresses, and now "
                "copies them in on each call. To avoid that, update weights in place."
            )
        return run

    def _forget_freed_weights(self) -> None:
        """Not done when a weight dies: to destroy a graph during a capture would break that."""
        for shape in self._shapes.values():
            shape.by_addresses = {
                addresses: (run, storages)
                for addresses, (run, storages) in shape.by_addresses.items()
                if all(storage() is not None for storage in storages)
            }


def _signature(arg: Any) -> Hashable:
    """A number is part of the kernels' arguments. As text, NaN equals NaN, and -0.0 is not 0.0."""
    return (arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else repr(arg)
