"""Counts the calls of the user's model, and starts and stops a profiler by them."""

import contextlib
import multiprocessing.util
import os
import threading
from collections.abc import Callable, Iterator

from torch.profiler import record_function

from fxsplit_backend._torch.profiler import after_compiled_call
from fxsplit_backend.errors import FxsplitError, warn
from fxsplit_backend.options.profiler import ProfilerSettings
from fxsplit_backend.plan import Plan
from fxsplit_backend.profiling.recorders import GRAPH_RANGE, CudaRecorder, TorchRecorder
from fxsplit_backend.runtime.events import OWN, GraphNotes, Listener, working


class _Session:
    """Waits for `delay_iterations`, records for `max_iterations`, and is then finished."""

    def __init__(self, config: ProfilerSettings) -> None:
        self.config, self.process = config, os.getpid()
        self.recorder = TorchRecorder(config) if config.profiler == "torch" else CudaRecorder()
        self.recording = self.finished = False
        self.begun = self._recorded = 0
        # Unlike atexit, this also runs in a child that multiprocessing has forked.
        self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    @working(OWN)
    def start(self) -> None:
        while _inherited:
            _inherited.pop().recorder.discard()
        self.recorder.start()
        self.recording = True

    def begin_iteration(self) -> bool:
        """Whether it is one of those to record."""
        with _lock:
            if not self.recorder.sees_this_thread():
                return False
            self.begun += 1
            place = self.begun - self.config.delay_iterations
            if self.finished or place <= 0 or 0 < self.config.max_iterations < place:
                return False
            if not self.recording:
                with self._sparing_the_call():
                    self.start()
            return self.recording

    def end_iteration(self) -> None:
        with _lock:
            self._recorded += 1
            if self._recorded == self.config.max_iterations:
                with self._sparing_the_call():
                    self.finish()

    @working(OWN)
    def finish(self) -> None:
        with _lock:
            was_recording, self.recording, self.finished = self.recording, False, True
            self._at_exit.cancel()
            if was_recording and self.process == os.getpid():
                self.recorder.stop()

    def close(self) -> None:
        """Finish, and say so if the delay was never reached."""
        waiting = not self.recording and not self.finished
        self.finish()
        if waiting and self.config.delay_iterations:
            warn(
                f"Nothing was profiled: delay_iterations is {self.config.delay_iterations}, and "
                f"the session ended after {self.begun}. An iteration is a call of a model that "
                "fxsplit compiled or mark_layers marked, or a ProfilerConfig.iteration() block."
            )

    @contextlib.contextmanager
    def _sparing_the_call(self) -> Iterator[None]:
        """A profiler's failure should not cost the user's call its result."""
        try:
            yield
        except FxsplitError as error:
            self.finish()
            warn(f"The profiler session has ended without its trace: {error}")


class _Thread(threading.local):
    #: The sessions that have counted the running iteration, and whether each records it.
    iteration: dict[_Session, bool] | None = None


_lock = threading.RLock()
_thread = _Thread()
#: Sessions that the program started itself. While there is one, no other begins.
STARTED: dict[ProfilerSettings, _Session] = {}
#: Sessions that options or the environment ask for. Graphs with equal configs share one.
_automatic: dict[ProfilerSettings, _Session] = {}
#: In a forked child, those that were recording in the parent.
_inherited: list[_Session] = []


def open_session(config: ProfilerSettings) -> None:
    if config.profiler is None:
        return
    with _lock:
        if config in STARTED:
            raise FxsplitError("this ProfilerConfig has been started already; stop it first")
        session = _Session(config)
        for other in _automatic.values():
            if other.recording or other.config == config:
                other.finish()
        if not config.delay_iterations:
            session.start()
        STARTED[config] = session


def close_session(config: ProfilerSettings) -> None:
    if session := STARTED.pop(config, None):
        session.close()


def close_automatic_sessions() -> None:
    while _automatic:
        _automatic.popitem()[1].close()


def _automatic_session(config: ProfilerSettings) -> _Session:
    with _lock:
        if config not in _automatic:
            _automatic[config] = _Session(config)
            if config in STARTED:  # The program has taken this one over.
                _automatic[config].finish()
        return _automatic[config]


def begin_iteration() -> Callable[[], None]:
    """Returns what ends it. Within another iteration of this thread, both do nothing."""
    if _thread.iteration is not None:
        return lambda: None
    counted = {session: session.begin_iteration() for session in list(STARTED.values())}
    _thread.iteration = counted

    def end() -> None:
        _thread.iteration = None
        for session, recorded in counted.items():
            if recorded:
                session.end_iteration()

    return end


@contextlib.contextmanager
def iteration() -> Iterator[None]:
    end = begin_iteration()
    try:
        yield
    finally:
        end()


class SessionListener(Listener):
    """Counts a graph's calls as iterations. `config` is that of the options or the environment.

    Raises FxsplitError at once if the profiler could not start, or could not write its trace.
    """

    def __init__(self, config: ProfilerSettings | None) -> None:
        self._own = _automatic_session(config) if config and config.profiler else None

    def is_listening(self) -> bool:
        if self._own is None:
            return bool(STARTED)
        if self._own.process != os.getpid():
            self._own = _automatic_session(self._own.config)
        return bool(STARTED) or not self._own.finished

    @contextlib.contextmanager
    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if graph.captured.kind != "backward":
                _count_call(self._own, stack)
            with record_function(GRAPH_RANGE):
                yield


def _count_call(own: _Session | None, graph_call: contextlib.ExitStack) -> None:
    if _thread.iteration is None:
        end = begin_iteration()
        if not after_compiled_call(end):
            graph_call.callback(end)
    counted = _thread.iteration
    assert counted is not None
    if own is not None and own not in counted and not STARTED:
        counted[own] = own.begin_iteration()


def _forget_the_parent() -> None:
    """A forked worker counts its own calls, and writes its own trace."""
    global _lock
    _lock, _thread.iteration = threading.RLock(), None
    _inherited.extend(s for s in (*STARTED.values(), *_automatic.values()) if s.recording)
    STARTED.clear()
    _automatic.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parent)
