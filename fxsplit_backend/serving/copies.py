"""Hears of each copy that is made of one object, with no change to its class."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_HOOK = "__reduce_ex__"


@dataclass(frozen=True)
class Follower:
    """`on_copy` is given each finished copy. A pickle has only the attributes that `is_pickled`."""

    on_copy: Callable[[Any], None]
    is_pickled: Callable[[Any], bool]

    def follow(self, thing: Any) -> None:
        """Its copies are followed too."""
        vars(thing)[_HOOK] = _Reducer(thing, self)


class _State(dict[str, Any]):
    follower: Follower

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kept = (item for item in self.items() if self.follower.is_pickled(item[1]))
        return dict, (), None, None, kept

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)


class _Reducer:
    """`copy` and `pickle` both ask the instance how to rebuild it."""

    def __init__(self, thing: Any, follower: Follower) -> None:
        self._thing, self._follower = thing, follower

    def __call__(self, protocol: int) -> Any:
        parts = getattr(type(self._thing), _HOOK)(self._thing, protocol)
        if len(parts) < 3 or not isinstance(parts[2], dict):
            return parts
        make, args, attributes, *items = parts
        state = _State({name: value for name, value in attributes.items() if name != _HOOK})
        state.follower = self._follower
        # Of a function with this name, `pickle` stores only the arguments.
        is_unseen = getattr(make, "__name__", None) == "__newobj__"
        return self._followed(make) if is_unseen else make, args, state, *items

    def _followed(self, make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def make_twin(*args: Any) -> Any:
            def fill(state: dict[str, Any]) -> None:
                del vars(twin)["__setstate__"]
                twin.__setstate__(state)
                self._follower.follow(twin)
                self._follower.on_copy(twin)

            twin = make(*args)
            vars(twin)["__setstate__"] = fill
            return twin

        return make_twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Reducer":
        """For a class that copies its instances' dicts by itself."""
        return _Reducer(copy.deepcopy(self._thing, memo), self._follower)
