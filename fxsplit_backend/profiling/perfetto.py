"""Adds a track of modules and kernels to a torch.profiler trace, under the calls of engines."""

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fxsplit_backend.profiling.attribution import Kernel, label, shared_path

Event = dict[str, Any]

#: With a number after it, the range around one call of an engine.
ENGINE_RANGE = "engine call"
_TRACK = "inside the engine"
_PIECE = re.compile(r"\w+\d \[")
_MICROSECONDS = 1e6


def draw_kernels(events: Sequence[Event], runs: Sequence[Sequence[Kernel]]) -> list[Event]:
    """Counters give durations alone, so each run's kernels lie end to end from where it began.

    They were timed in other calls, and are shrunk to fit if this one was quicker.
    """
    drawn: list[Event] = []
    for call, kernels in _engine_calls(events, runs):
        track = {"pid": call["pid"], "tid": 0}
        if not drawn:
            drawn.append({"ph": "M", "name": "thread_name", **track, "args": {"name": _TRACK}})
        # Whole numbers, because a viewer drops a slice that outlasts its parent by a rounding.
        start = math.ceil(call["ts"])
        room = max(math.floor(call["ts"] + call["dur"]) - start, 0)
        elapsed = list(itertools.accumulate((kernel.seconds for kernel in kernels), initial=0.0))
        scale = min(_MICROSECONDS, room / (elapsed[-1] or 1))
        times = [start + round(seconds * scale) for seconds in elapsed]
        spans = list(zip(kernels, times, times[1:], strict=False))
        drawn += ({"ph": "X", **track, **event} for event in _slices(spans, 0))
    return drawn


def pieces_without_kernels(
    events: Sequence[Event], runs: Sequence[Sequence[Kernel]]
) -> dict[str, float]:
    """The seconds of each piece that no engine gave counters for, by the name of its range."""
    starts = sorted(call["ts"] for call, _ in _engine_calls(events, runs))
    seconds: dict[str, float] = defaultdict(float)
    for event in _ranges(events):
        start, end = event["ts"], event["ts"] + event["dur"]
        counted = bisect.bisect_left(starts, start) < bisect.bisect_right(starts, end)
        if _PIECE.match(event["name"]) and not counted:
            seconds[event["name"]] += event["dur"] / _MICROSECONDS
    return dict(seconds)


def _ranges(events: Sequence[Event]) -> Iterator[Event]:
    return (event for event in events if event.get("cat") == "user_annotation")


def _engine_calls(
    events: Sequence[Event], runs: Sequence[Sequence[Kernel]]
) -> list[tuple[Event, Sequence[Kernel]]]:
    by_name = {event["name"]: event for event in _ranges(events)}
    calls = [(by_name.get(f"{ENGINE_RANGE} {index}"), run) for index, run in enumerate(runs)]
    return [(call, run) for call, run in calls if call and run]


def _slices(spans: list[tuple[Kernel, int, int]], depth: int) -> Iterator[Event]:
    """Kernels that follow each other in one module share its slice. Parents come first."""
    for path, group in itertools.groupby(
        spans, lambda span: _enclosing(span[0])[depth : depth + 1]
    ):
        inside = list(group)
        if path:
            start, end = inside[0][1], inside[-1][2]
            yield {"cat": "module", "name": path[0], "ts": start, "dur": end - start}
            yield from _slices(inside, depth + 1)
            continue
        for kernel, start, end in inside:
            facts = {
                "modules": kernel.modules,
                "source": kernel.source,
                "nodes": kernel.nodes,
                "mean_us": round(kernel.seconds * _MICROSECONDS, 1),
            }
            yield {
                "cat": "engine_kernel",
                "name": kernel.name,
                "ts": start,
                "dur": end - start,
                "args": facts,
            }


def _enclosing(kernel: Kernel) -> list[str]:
    """The names of the slices above a kernel."""
    paths = list(itertools.accumulate(shared_path(kernel.modules), "{}.{}".format))
    return [*paths, label(kernel.modules, within=True)] if len(kernel.modules) > 1 else paths
