"""`torch.compile` for one model, with a say in what happens when no graph fits a call."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fxsplit_backend._torch import frames
from fxsplit_backend._torch.breaks import BreakLog
from fxsplit_backend._torch.dynamo_cache import (
    dropping_weak_references,
    recompile_limit,
    without_recompile_limits,
)
from fxsplit_backend._torch.eager_layers import forbidding_eager_layers
from fxsplit_backend._torch.fakes import results_remembered
from fxsplit_backend._torch.recording import recording
from fxsplit_backend.backend import backend_for
from fxsplit_backend.errors import FxsplitError, warn
from fxsplit_backend.frontend.bytecode import FrameKey, key_of
from fxsplit_backend.frontend.shapes import trace_with_sizes
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.report.breaks import in_plain_words
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.serving.history import History
from fxsplit_backend.serving.traces import LoadedTrace, NewTrace, Trace
from fxsplit_backend.serving.warming import is_warming_up

#: Of one function. Each way of decoding takes two or three, so Dynamo's eight are soon used up.
_MOST_GRAPHS = 32
_CONSEQUENCES = {
    "eager": "It runs in eager. To compile for it, make such a call inside warm_up().",
    "raise": "on_miss='raise' forbids compiling it. Make such a call inside warm_up().",
    "compile": "It is traced now. To spare that, make such a call before save().",
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `accelerate`, as the user gave them."""

    options: Mapping[str, Any] = field(default_factory=dict)
    mode: str = "default"
    dynamic: bool | None = None


class Accelerator:
    """Holds one model's traces. Raises ValueError for bad settings.

    `compile` is its decorator. `skipped` has the frames that Dynamo leaves to eager.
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
        self.history = History(name)
        #: What the backend has compiled in the trace that is under way.
        self._graphs: list[CompiledGraph | None] = []
        self._kinds_of_miss: set[str] = set()
        self.compile = frames.intercepted(
            backend_for(self.options, self._graphs.append), self._on_miss
        )

    def for_a_copy(self) -> "Accelerator":
        twin = Accelerator(self.name, self.settings)
        twin.traces |= {key: [t.for_a_copy() for t in ts] for key, ts in self.traces.items()}
        twin.skipped |= self.skipped
        twin.history = self.history.for_a_copy()
        return twin

    @contextlib.contextmanager
    def first_call(self) -> Iterator[None]:
        """Goes round a model's first call, and warns if no part of it has reached a graph."""
        log = BreakLog()
        with forbidding_eager_layers() if self.options.require_full else contextlib.nullcontext():
            yield
        traces = [trace for each in list(self.traces.values()) for trace in each]
        if not any(trace.graph for trace in traces) and (breaks := log.breaks()):
            cause = next((each for each in breaks if each.skipped), breaks[0])
            words = in_plain_words({"reason": cause.reason})
            warn(
                f"No part of {self.name} reaches an engine, so it runs in eager. Dynamo gave up at "
                f"{cause.file}:{cause.line} ({cause.code}): {words}. Layers "
                "that are in a module of their own, such as an nn.Sequential, would be compiled."
            )

    def _on_miss(self, frame: frames.Frame, trace: Callable[[], frames.Answer]) -> frames.Answer:
        key = key_of(frame.f_code)
        if key in self.skipped:
            return frames.skipped(self.skipped[key])
        earlier = self.traces.get(key, [])
        for known in earlier:
            if known.fits(frame):
                return known.answer(frame)
        if not frames.has_work(frame):
            return trace()
        # Reasons are slow to find, and a frame that is past the limit misses on every call.
        reasons = functools.cache(lambda: _why_none_fits(earlier, frame))
        on_miss, is_loaded = self.options.on_miss, any(type(t) is LoadedTrace for t in earlier)
        is_expected = self.history.permits(frame.f_code.co_qualname) or is_warming_up()
        if not is_expected and (on_miss != "compile" or is_loaded):
            self._tell(reasons(), frame)
            if on_miss == "eager":
                return frames.in_eager()
        if earlier and len(earlier) >= recompile_limit(_MOST_GRAPHS):
            return self._at_the_limit(earlier, frame)
        cause = reasons()
        try:
            with (
                recording(frame.f_code) as recorded,
                without_recompile_limits(),
                dropping_weak_references(),
                results_remembered(),
            ):
                answer = trace_with_sizes(frame, trace, self.settings.dynamic)
            graph = self._graphs[-1] if self._graphs else None
        finally:
            self._graphs.clear()  # Dynamo keeps the list for good.
        self.history.traced(frame.f_code.co_qualname, graph)
        if graph is not None and cause:
            graph.was_needed_because(cause)
        if (code := frames.code_of(answer)) is not None:
            self.traces[key].append(new := NewTrace(code, recorded, frame, graph))
            return new.answer(frame)
        if (actions := frames.skipping(answer)) is not None:
            self.skipped[key] = actions
        return answer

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
        """Raise, or warn once for each kind of miss. Those of a kind differ only in numbers."""
        where = frame.f_code.co_qualname.removeprefix("torch_dynamo_resume_in_")
        how = reasons or "no warm-up has reached it"
        message = f"No graph of {self.name} fits a call of {where}: {how}."
        message += f" {_CONSEQUENCES[self.options.on_miss]}"
        if self.options.on_miss == "raise":
            raise FxsplitError(message)
        if (kind := re.sub(r"(?<![\w\[])\d+|(?<= \[)\d+", "", message)) not in self._kinds_of_miss:
            self._kinds_of_miss.add(kind)
            warn(message)


def _why_none_fits(traces: list[Trace], frame: frames.Frame) -> str:
    return "; ".join(dict.fromkeys(trace.why_not(frame) for trace in traces))
