"""`torch.compile` for one model, with a say in what happens when no graph fits a call."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fxsplit_backend._torch import frames
from fxsplit_backend._torch.breaks import RESUMED, Break
from fxsplit_backend._torch.dynamo_cache import recompile_limit
from fxsplit_backend._torch.eager_layers import forbidding_eager_layers
from fxsplit_backend.collector import seldom_collecting
from fxsplit_backend.errors import FxsplitError, warn
from fxsplit_backend.frontend.bytecode import FrameKey, key_of
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.progress import waiting
from fxsplit_backend.report.breaks import in_plain_words
from fxsplit_backend.runtime.events import working
from fxsplit_backend.runtime.rehearsal import is_rehearsing
from fxsplit_backend.serving.background import Background, NoChild, is_idle, proving
from fxsplit_backend.serving.history import FORWARD, Call, History, current_call, start_of
from fxsplit_backend.serving.tracer import KeptTrace, Miss, Outcome, Tracer
from fxsplit_backend.serving.traces import LoadedTrace, Trace
from fxsplit_backend.serving.warming import is_warming_up
from fxsplit_backend.storage.kept import NOT_KEPT, keep

#: Of one function. Each way of decoding takes two or three, so Dynamo's eight are soon used up.
_MOST_GRAPHS = 32
_CONSEQUENCES = {
    "eager": "It runs in eager. To compile for it, make such a call inside warm_up().",
    "raise": "on_miss='raise' forbids compiling it. Make such a call inside warm_up().",
    "compile": "It is traced now. To spare that, make such a call before save().",
    "background": "Eager has served it meanwhile. To spare that, make such a call before save().",
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `accelerate`, as the user gave them."""

    options: Mapping[str, Any] = field(default_factory=dict)
    mode: str = "default"
    dynamic: bool | None = None


class Accelerator:
    """Holds one model's traces. Raises ValueError for bad settings.

    `skipped` has the frames that Dynamo leaves to eager. `on_break` has a function for some frames,
    which is called once one turns out to be more than one graph. `layers` names the frames that
    are single layers. `misses` counts the frames that no trace has fitted.
    """

    def __init__(self, name: str, settings: Settings) -> None:
        if not isinstance(settings.dynamic, bool | None):
            raise ValueError(
                f"fxsplit's dynamic must be True, False or None, not {settings.dynamic!r}"
            )
        self.name, self.options = name, parse_options(settings.options, settings.mode)
        self.settings = replace(settings, options=dict(settings.options))
        self.traces: dict[FrameKey, list[Trace]] = defaultdict(list)
        self.skipped: dict[FrameKey, tuple[int, int]] = {}
        self.on_break: dict[FrameKey, Callable[[], None]] = {}
        self.layers, self.misses = set[str](), 0
        self.history = History(name)
        self._kinds_of_miss: set[str] = set()
        #: Where Dynamo has given up, until the model is known to reach a graph or not.
        self._breaks: list[Break] = []
        self._tracer = Tracer(self.options, settings.dynamic)
        self._background = Background(self.options, self._is_needed, self._take_from_a_child)
        self._decorator = frames.intercepted(self._tracer.backend, self._on_miss)

    def for_a_copy(self) -> "Accelerator":
        twin = Accelerator(self.name, self.settings)
        twin.traces |= {key: [t.for_a_copy() for t in ts] for key, ts in self.traces.items()}
        twin.skipped |= self.skipped
        twin.history = self.history.for_a_copy()
        return twin

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: Callable[..., Any] = self._decorator(function)
        if self.options.on_miss != "background":
            return compiled

        def call(*args: Any) -> Any:
            if proving and not _may_wait():
                return function(*args)
            was_idle, result = is_idle(), compiled(*args)
            if self._breaks and was_idle and is_idle():
                self._warn_if_all_eager()
            return result

        return call

    @contextlib.contextmanager
    def first_call(self) -> Iterator[None]:
        """Goes round a model's first call, and warns if no part of it has reached a graph."""
        with forbidding_eager_layers() if self.options.require_full else contextlib.nullcontext():
            yield
        if self.options.on_miss != "background":
            self._warn_if_all_eager()

    def _warn_if_all_eager(self) -> None:
        breaks, self._breaks = self._breaks, []
        traces = [trace for each in list(self.traces.values()) for trace in each]
        if breaks and not any(trace.graph for trace in traces):
            cause = next((each for each in breaks if each.skipped), breaks[0])
            words = in_plain_words(cause._asdict())
            warn(
                f"No part of {self.name} reaches an engine, so it runs in eager. Dynamo gave up at "
                f"{cause.file}:{cause.line} ({cause.code}): {words}."
            )

    def _on_miss(self, frame: frames.Frame, trace: Callable[[], frames.Answer]) -> frames.Answer:
        answer = self._answer(key := key_of(frame.f_code), frame, trace)
        self.tell_of_break(key)
        return answer

    def tell_of_break(self, key: FrameKey) -> None:
        """Calls the frame's function in `on_break`, if it has one and is more than one graph."""
        if key in self.on_break and (
            key in self.skipped or any(trace.has_a_break for trace in self.traces.get(key, ()))
        ):
            self.on_break[key]()

    def _answer(
        self, key: FrameKey, frame: frames.Frame, trace: Callable[[], frames.Answer]
    ) -> frames.Answer:
        if key in self.skipped:
            return frames.skipped(self.skipped[key])
        earlier = self.traces.get(key, [])
        for known in earlier:
            if known.fits(frame):
                return known.answer(frame)
        if not frames.has_work(frame):
            return trace()
        self.misses += 1
        # Reasons are slow to find, and a frame that is past the limit misses on every call.
        reasons = functools.cache(lambda: _why_none_fits(earlier, frame))
        on_miss, is_loaded = self._policy(frame), any(type(t) is LoadedTrace for t in earlier)
        is_expected = self.history.permits(frame.f_code.co_qualname) or is_warming_up()
        if not is_expected and (
            on_miss in ("eager", "raise") or (on_miss == "compile" and is_loaded)
        ):
            self._tell(reasons(), frame)
            if on_miss == "eager":
                return frames.in_eager()
        if earlier and len(earlier) >= recompile_limit(_MOST_GRAPHS):
            return self._at_the_limit(earlier, frame)
        with contextlib.ExitStack() as now:
            ending = call.ending if (call := current_call()) else now
            miss = Miss(frame, call.module if call else None, trace, _is_outermost(frame, call))
            is_left = on_miss == "background" and not _may_wait()
            if is_left and self._leave_to_a_child(miss, reasons, ending):
                return frames.in_eager()
            return self._in_the_call(miss, reasons(), ending)

    @working("tracing")
    def _in_the_call(self, miss: Miss, cause: str, ending: contextlib.ExitStack) -> frames.Answer:
        """The wait lasts until the outermost call's `ending`, since that builds the engines."""
        call = current_call()
        if (wait := call.wait if call else None) is None:
            what, why = f"loading {self.name} from the cache", cause or _first_time(miss.frame)
            wait = ending.enter_context(waiting(what, why, is_shown=self.options.progress))
            ending.enter_context(seldom_collecting())
            if call is not None:
                call.wait = wait
        if (outcome := self._tracer.find(miss)) is None:
            wait.what = f"compiling {self.name}"
            outcome = self._tracer.trace(miss)
        self._take(miss.frame, outcome, cause)
        if outcome.obstacle:
            wait.remarks.append(f"{NOT_KEPT} {outcome.obstacle}")
        if (new := outcome.trace) is None:
            assert outcome.answer is not None
            return outcome.answer
        if new.graph is not None:
            ending.callback(keep, new.graph, if_built=isinstance(new, KeptTrace))
        return new.answer(miss.frame)

    def _take(self, frame: frames.Frame, outcome: Outcome, cause: str) -> None:
        key, graph = key_of(frame.f_code), outcome.trace.graph if outcome.trace else None
        self.history.traced(frame.f_code.co_qualname, graph)
        self._breaks += outcome.breaks
        if graph is not None and cause:
            graph.was_needed_because(cause)
        if outcome.file is not None:
            outcome.file.serves(graph)
            self._tracer.taken.add(outcome.file.name)
        if outcome.trace is not None:
            self.traces[key].append(outcome.trace)
        elif outcome.skipped is not None:
            self.skipped[key] = outcome.skipped

    def _leave_to_a_child(
        self, miss: Miss, reasons: Callable[[], str], ending: contextlib.ExitStack
    ) -> bool:
        """Returns False if the call has to trace the frame itself."""

        def work() -> tuple[Outcome, str]:
            return self._tracer.in_a_child(miss), reasons()

        try:
            if self._background.start(miss.frame, work, ending):
                self.history.traced(miss.frame.f_code.co_qualname, None)
        except NoChild as why:
            self._warn_once(
                f"{self.name} cannot be traced in the background, so this call waits: {why}."
            )
            return False
        return True

    def _is_needed(self, frame: frames.Frame) -> bool:
        return not any(known.fits(frame) for known in self.traces.get(key_of(frame.f_code), ()))

    def _take_from_a_child(self, frame: frames.Frame, outcome: Outcome, cause: str) -> None:
        is_loaded = any(type(t) is LoadedTrace for t in self.traces.get(key_of(frame.f_code), ()))
        self._take(frame, outcome, cause)
        if is_loaded:
            self._tell(cause, frame)

    def _at_the_limit(self, earlier: list[Trace], frame: frames.Frame) -> frames.Answer:
        if (where := frame.f_code.co_qualname) not in self._kinds_of_miss:
            self._kinds_of_miss.add(where)
            warn(
                f"{self.name} has {len(earlier)} graphs of {where}. From now on a call that fits "
                f"none runs in eager, as this one: {earlier[-1].why_not(frame)}. "
                "torch._dynamo.config.recompile_limit sets that number."
            )
        return frames.in_eager()

    def _tell(self, reasons: str, frame: frames.Frame) -> None:
        """Raise, or warn once for each kind of miss."""
        where = frame.f_code.co_qualname.removeprefix(RESUMED)
        how = reasons or "no warm-up has reached it"
        message = f"No graph of {self.name} fits a call of {where}: {how}."
        message += f" {_CONSEQUENCES[self._policy(frame)]}"
        if self._policy(frame) == "raise":
            raise FxsplitError(message)
        self._warn_once(message)

    def _policy(self, frame: frames.Frame) -> str:
        """Which single layers a call reaches depends on its values, so that is no error."""
        is_spared = self.options.on_miss == "raise" and frame.f_code.co_qualname in self.layers
        return "eager" if is_spared else self.options.on_miss

    def _warn_once(self, message: str) -> None:
        """Messages of a kind differ only in numbers."""
        if (kind := re.sub(r"(?<![\w\[])\d+|(?<= \[)\d+", "", message)) not in self._kinds_of_miss:
            self._kinds_of_miss.add(kind)
            warn(message)


def _may_wait() -> bool:
    return is_warming_up() or is_rehearsing()


def _is_outermost(frame: frames.Frame, call: Call | None) -> bool:
    """A part that is one of torch's modules may be entered through the same frame from inside."""
    if call is None or frame.f_code.co_qualname != (call.path or FORWARD):
        return False
    is_reentered = call.path and type(call.module).forward.__module__.startswith("torch.nn.")
    return frame.f_locals.get("self") is call.module and not is_reentered


def _first_time(frame: frames.Frame) -> str:
    """Why a frame that has no trace at all needs one."""
    call, name = current_call(), frame.f_code.co_qualname
    if call is not None and start_of(name, call.path, call.module):
        return f"the first call of its {call.path}" if call.path else "its first call"
    return f"{name.removeprefix(RESUMED)} is reached for the first time"


def _why_none_fits(traces: list[Trace], frame: frames.Frame) -> str:
    return "; ".join(dict.fromkeys(trace.why_not(frame) for trace in traces))
