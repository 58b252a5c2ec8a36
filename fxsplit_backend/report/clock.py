"""A stopwatch that gives each moment of a thread to one place, so that the places add up."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from fxsplit_backend.runtime.events import OWN

OUTSIDE = "outside"
PLACES = ("engines", "host", "cuts", "checks", "tracing", OUTSIDE)

#: Is given a span's seconds, less those of the spans inside it, and says where they went.
Divide = Callable[[float], Mapping[str, float]]


class _Thread(threading.local):
    span: "_Span | None" = None


class Clock:
    """Threads' times add up. While it is `running`, the time in which no thread is inside a span
    is `OUTSIDE`."""

    def __init__(self) -> None:
        self._lock, self.thread = threading.Lock(), _Thread()
        self._seconds = dict.fromkeys((*PLACES, OWN), 0.0)
        self._final: dict[str, float] | None = None
        self._busy_threads, self._last_change = 0, time.perf_counter()
        #: When it began to run, if it has.
        self.start: float | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Only what happens inside counts."""
        with self._lock:
            self._seconds = dict.fromkeys(self._seconds, 0.0)
            self.start = self._last_change = time.perf_counter()
        try:
            yield
        finally:
            self._final = self.seconds()

    def span(self, place: str | Divide) -> "_Span":
        return _Span(self, (lambda seconds: {place: seconds}) if isinstance(place, str) else place)

    def seconds(self) -> dict[str, float]:
        """A span that is still open has not counted yet."""
        self.add({}, time.perf_counter(), 0)
        with self._lock:
            return dict(self._final or self._seconds)

    def add(self, seconds: Mapping[str, float], now: float, busy_threads: int) -> None:
        with self._lock:
            if self.start is not None and not self._busy_threads:
                self._seconds[OUTSIDE] += max(now - self._last_change, 0)
            self._busy_threads += busy_threads
            self._last_change = max(now, self._last_change)
            for place, more in seconds.items():
                self._seconds[place] += more


class _Span:
    def __init__(self, clock: Clock, divide: Divide) -> None:
        self._clock, self._divide, self._inner = clock, divide, 0.0

    def __enter__(self) -> None:
        thread = self._clock.thread
        self._outer, thread.span = thread.span, self
        self._start = time.perf_counter()
        if self._outer is None:
            self._clock.add({}, self._start, 1)

    def __exit__(self, *_exception: object) -> None:
        elapsed = (now := time.perf_counter()) - self._start
        self._clock.thread.span = outer = self._outer
        if outer is not None:
            outer._inner += elapsed
        self._clock.add(self._divide(elapsed - self._inner), now, -(outer is None))
