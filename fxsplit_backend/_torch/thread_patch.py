"""Changes what some of torch's functions do, for one thread only."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fxsplit_backend.locks import ForkSafeLock


class ThreadPatch:
    """Wraps the functions at `places()` while any thread is inside `using`.

    In such a thread a call becomes `handler(function, *args, **kwargs)`. Others call the function,
    through the `usual` handler if there is one.
    """

    def __init__(
        self,
        places: Callable[[], Iterable[tuple[Any, str]]],
        usual: Callable[..., Any] | None = None,
    ) -> None:
        self._places, self._usual = places, usual
        self._lock, self._local = ForkSafeLock(), threading.local()
        self._patches, self._users = contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def using(self, handler: Callable[..., Any] | None) -> Iterator[None]:
        """None sets an outer handler aside."""
        with self.installed():
            outer, self._local.handler = getattr(self._local, "handler", None), handler
            try:
                yield
            finally:
                self._local.handler = outer

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock():
            if not self._users:
                wrap = functools.cache(self._wrap)  # A function with two names stays one object.
                for owner, name in self._places():
                    self._patches.enter_context(_wrapped(owner, name, wrap))
            self._users += 1
        try:
            yield
        finally:
            with self._lock():
                self._users -= 1
                if not self._users:
                    self._patches.close()

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (handler := getattr(self._local, "handler", None) or self._usual) is None:
                return function(*args, **kwargs)
            return handler(function, *args, **kwargs)

        return wrapper


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """If another thread wraps the function meanwhile, its wrapper stays, with ours inside it."""
    function = getattr(owner, name)
    setattr(owner, name, wrapper := wrap(function))
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, function)
