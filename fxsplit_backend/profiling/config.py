"""A profiler session as users start and stop it."""

import contextlib
from typing import Self

from fxsplit_backend.options.profiler import ProfilerSettings
from fxsplit_backend.profiling import sessions


class ProfilerConfig(ProfilerSettings):
    """Pass it as the `profiler` option, or use it in a `with` statement around any code.

    A field that is not given is read from FXSPLIT_<FIELD>. docs/profiling.md explains each one.
    """

    def start(self) -> None:
        """Begin a session: the profiler starts now, or after `delay_iterations`."""
        sessions.open_session(self)

    def stop(self) -> None:
        """End the session and write its trace, unless `max_iterations` has done so."""
        sessions.close_session(self)

    def iteration(self) -> contextlib.AbstractContextManager[None]:
        """Count a block as one iteration, however many calls of models it makes."""
        return sessions.iteration()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
