"""What an accelerated model keeps through an upgrade, when its traces are of no use."""

import contextlib
import copy
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch.nn import Module

from fxsplit_backend.errors import warn
from fxsplit_backend.precision.graph_calibration import GraphCalibration, inputs_of, places_in
from fxsplit_backend.progress import Wait
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.rehearsal import is_rehearsing
from fxsplit_backend.serving.calls import describe

#: The frame in which a call of the model itself starts. A part's goes by the part's path.
FORWARD = "forward"
#: Stands for all other frames, which come after graph breaks.
LATER = ""
#: Dynamo may be asked about a frame that it declines on every call.
_MOST_RECORDS = 1024


def start_of(frame: str, path: str, module: Module) -> str | None:
    """The name of the start of a call of the part at `path`, if that is in this frame.

    A model's own `forward` is a frame apart if it has a graph break, and counts too.
    """
    own = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    is_start = frame == (path or FORWARD) or (not path and own and frame == own.co_qualname)
    return (path or FORWARD) if is_start else None


@dataclass
class Record:
    """A call of the part at `path` that had Dynamo trace. `description` is None if it has none.

    `frames` counts its traces: of the frame in which it started, and of `LATER` ones.
    """

    path: str
    description: dict[str, Any] | None
    frames: dict[str, int] = field(default_factory=dict)


class Missed(Exception):
    """A call that was only to show whether a trace fits it has found none, for this frame."""


class _Thread(threading.local):
    call: "Call | None" = None


_thread = _Thread()


class Call:
    """Goes round the outermost call of a thread. `wait` is set once it has to wait."""

    record: Record | None = None
    wait: Wait | None = None
    is_permitted = False

    def __init__(self, history: "History", path: str, module: Module, arguments: Any) -> None:
        self._history, self.path, self.module, self.arguments = history, path, module, arguments

    @functools.cached_property
    def ending(self) -> contextlib.ExitStack:
        """It is left when the call ends."""
        return contextlib.ExitStack()

    def __enter__(self) -> None:
        _thread.call = self

    def __exit__(self, *exception: Any) -> None:
        _thread.call = None
        if "ending" in vars(self):
            self.ending.__exit__(*exception)
        if self.is_permitted and not is_rehearsing():
            self._history.tell_of_unmatched()


def current_call() -> Call | None:
    return _thread.call


class History:
    """`owed` counts, by frame, the traces that may be made whatever `on_miss` says.

    `unclaimed` are the saved calibrations that no graph of this process has taken yet.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.records: list[Record] = []
        self.owed: Counter[str] = Counter()
        self.unclaimed: list[GraphCalibration] = []
        #: While it is set, a made-up call that no trace fits raises `Missed`.
        self.is_probing = False
        self._claimed: list[GraphCalibration] = []
        #: Whether an unclaimed calibration is to get a warning.
        self.warns_of_unclaimed = False

    def for_a_copy(self) -> "History":
        twin = copy.copy(self)
        twin.records, twin.owed = list(self.records), self.owed.copy()
        twin.unclaimed, twin._claimed = list(self.unclaimed), list(self._claimed)
        return twin

    def call(self, path: str, module: Module, args: Any, kwargs: Mapping[str, Any]) -> Call:
        """For a `with` block round a call that may lead to traces."""
        return Call(self, path, module, (args, kwargs))

    def permits(self, frame: str) -> bool:
        """Whether the frame of this name may be traced whatever `on_miss` says.

        Once a call may, it may to its end, since another torch may break its graphs elsewhere.
        """
        if (call := _thread.call) is None:
            return False
        if is_rehearsing() and self.is_probing:
            raise Missed(start_of(frame, call.path, call.module) or LATER)
        call.is_permitted |= is_rehearsing() or self.owed[self._account(call, frame)] > 0
        return call.is_permitted

    def traced(self, frame: str, graph: CompiledGraph | None) -> None:
        """Dynamo has traced the frame, which has not run yet."""
        if graph is not None and (self.unclaimed or self._claimed):
            self._hand_calibration_to(graph)
        if (call := _thread.call) is None:
            return
        if not is_rehearsing():
            self.owed -= Counter([self._account(call, frame)])
        if call.record is None:
            if len(self.records) >= _MOST_RECORDS:
                return
            call.record = Record(call.path, None if is_rehearsing() else _described(call))
            self.records.append(call.record)
        key = start_of(frame, call.path, call.module) or LATER
        call.record.frames[key] = call.record.frames.get(key, 0) + 1

    def _account(self, call: Call, frame: str) -> str:
        return start_of(frame, call.path, call.module) or (frame if self.owed[frame] else LATER)

    def _hand_calibration_to(self, graph: CompiledGraph) -> None:
        places, inputs = places_in(graph.captured.graph), inputs_of(graph.captured.graph)

        def fitness(saved: GraphCalibration) -> tuple[float, ...]:
            found = len(saved.among(places))
            return found, found / len(saved.layers), saved.inputs == inputs

        precision = graph.captured.options.precision
        usable = [each for each in self.unclaimed + self._claimed if each.precision == precision]
        if (best := max(usable, key=fitness, default=None)) and best.among(places):
            graph.start_from(best)
            # The rest may be for another graph, if the model now breaks in another place.
            taken = set(map(id, best.among(places).values()))
            rest = {key: layer for key, layer in best.layers.items() if id(layer) not in taken}
            if best in self.unclaimed:
                self._claimed.append(best)
                left = [GraphCalibration(best.precision, best.inputs, rest)] if rest else []
                at = self.unclaimed.index(best)
                self.unclaimed[at : at + 1] = left

    def tell_of_unmatched(self) -> None:
        """Once, when no further kind of call is expected that could claim a calibration."""
        if not (self.warns_of_unclaimed and self.unclaimed) or (+self.owed).keys() - {LATER}:
            return
        self.warns_of_unclaimed = False
        places = dict.fromkeys(place for each in self.unclaimed for place in each.layers)
        paths = list(dict.fromkeys(place.partition(":")[0] or self.name for place in places))
        warn(
            f"The saved {self.unclaimed[0].precision} calibration of {len(places)} layer(s) of "
            f"{self.name}, in {', '.join(paths[:3])}{' and more' * bool(paths[3:])}, matches no "
            "graph that has been traced. To calibrate anew, make typical calls inside warm_up()."
        )

    def to_json(
        self, graphs: Iterable[CompiledGraph], shelve: Callable[[np.ndarray], Any]
    ) -> dict[str, Any]:
        learnt = filter(None, (graph.calibration() for graph in graphs))
        return {
            "calls": list(map(asdict, list(self.records))),
            "owed": dict(self.owed),
            "calibrations": [calibration.to_json(shelve) for calibration in learnt],
            "unclaimed": [calibration.to_json(shelve) for calibration in self.unclaimed],
        }


def _described(call: Call) -> dict[str, Any] | None:
    try:
        return describe(call.module, *call.arguments)
    except Exception:  # An argument may be any object, and the call is served without this.
        return None
