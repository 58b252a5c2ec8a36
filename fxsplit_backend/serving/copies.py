"""Hears of each copy that is made of one object, with no change to its class."""

import copy
import functools
from collections.abc import Callable
from typing import Any

_HOOK = "__reduce_ex__"


def follow_copies(thing: Any, on_copy: Callable[[Any], None]) -> None:
    """Calls `on_copy` with each finished copy of `thing` and of its copies. Pickles are plain."""
    vars(thing)[_HOOK] = _Reducer(thing, on_copy)


class _Reducer:
    """`copy` and `pickle` both ask the instance how to rebuild it."""

    def __init__(self, thing: Any, on_copy: Callable[[Any], None]) -> None:
        self._thing, self._on_copy = thing, on_copy

    def __call__(self, protocol: int) -> Any:
        parts = type(self._thing).__reduce_ex__(self._thing, protocol)
        if len(parts) < 3 or not isinstance(parts[2], dict):
            return parts
        make, args, state, *items = parts
        state = {name: value for name, value in state.items() if name != _HOOK}
        # Of a function with this name, `pickle` stores only the arguments.
        is_unseen = getattr(make, "__name__", None) == "__newobj__"
        return self._followed(make) if is_unseen else make, args, state, *items

    def _followed(self, make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def make_twin(*args: Any) -> Any:
            def fill(state: dict[str, Any]) -> None:
                del vars(twin)["__setstate__"]
                twin.__setstate__(state)
                follow_copies(twin, self._on_copy)
                self._on_copy(twin)

            twin = make(*args)
            vars(twin)["__setstate__"] = fill
            return twin

        return make_twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Reducer":
        """For a class that copies its instances' dicts by itself."""
        return _Reducer(copy.deepcopy(self._thing, memo), self._on_copy)
