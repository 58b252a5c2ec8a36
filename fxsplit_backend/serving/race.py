"""Times a module's whole calls against eager's, and hands those that gain nothing back to eager.

A graph's own race leaves out what a call pays on the way there, such as its guards. If this one is
lost, the graphs' pieces go to the host, where reports and saved files show it. Calls whose graphs
have no engine left then go past them.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend.runtime.events import Listener, listening_to_all_graphs
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.tuning.timer import Tally, Turns, timed

#: Calls between two looks at which graphs a call reaches: at first, and at most.
_SOON, _SELDOM = 8, 256
#: A call that takes longer pays too little on its way to be worth a race.
_LONG = 0.02

Serve = Callable[[Any, Any], Any]


class _Reached(Listener):
    """The graphs that this thread calls, each with the elements of its largest call."""

    def __init__(self) -> None:
        self.graphs, self._thread = dict[CompiledGraph, int](), threading.get_ident()

    def call_arrives(self, graph: CompiledGraph, args: Sequence[Any]) -> None:
        if threading.get_ident() == self._thread:
            self.graphs[graph] = max(graph.elements(args), self.graphs.get(graph, 0))


class CallRace:
    """For one module. A call needs `serve` if this `is_active`, or once `until_look` has run out.

    `misses` counts the frames that no trace has fitted. Threads need no lock: a lost count only
    puts a verdict off.
    """

    def __init__(self, misses: Callable[[], int]) -> None:
        self._misses = misses
        self.is_active, self.until_look, self._interval = False, float(_SOON), float(_SOON)
        self._graphs: dict[CompiledGraph, int] = {}
        #: Sizes are elements of a call's tensors: the last look's, and the largest that was raced.
        self._size = self._most = 0
        self._eager_up_to = -1
        self._timing: tuple[Turns[float], Tally] | None = None

    def serve(self, compiled: Serve, eager: Serve, args: Any, kwargs: Any) -> Any:
        size = _elements(args) + (_elements(kwargs.values()) if kwargs else 0)
        for graph in self._graphs:
            if graph.is_heard():
                return compiled(args, kwargs)
        if (timing := self._timing) is None:
            if size <= self._eager_up_to and self.until_look > 0:
                return eager(args, kwargs)
            return self._look(compiled, args, kwargs, size)
        if WORKER.jobs:
            return compiled(args, kwargs)
        turns, tally = timing
        by_eager, self._most = turns.is_challengers, max(self._most, size)
        result, seconds = timed(eager if by_eager else compiled, args, kwargs)
        if seconds > _LONG and not by_eager and not tally.medians():
            self._timing, self.is_active, self.until_look = None, False, _SELDOM
        elif (ours := turns.add(by_eager, seconds, size)) is not None:
            tally.add(ours, seconds)
        if turns.is_over or not tally.is_open:
            self._decide(turns, tally)
        return result

    def _look(self, compiled: Serve, args: Any, kwargs: Any, size: int) -> Any:
        self.until_look, misses = self._interval, self._misses()
        with listening_to_all_graphs(reached := _Reached()):
            result = compiled(args, kwargs)
        graphs = self._graphs = reached.graphs
        is_steady = graphs and misses == self._misses() and not (WORKER.jobs or WORKER.waits)
        up_to, self._eager_up_to, self.is_active = self._eager_up_to, -1, False
        if not (is_steady and all(graph.is_settled() for graph in graphs)):
            self.until_look = self._interval = min(self._interval * 1.1, _SELDOM)
            return result
        self.until_look, self._interval = _SELDOM, _SOON
        if all(graph.is_plain for graph in graphs):
            self._eager_up_to, self.is_active = max(up_to, size), True
        elif all(graph.may_lose_to_eager() for graph in graphs):
            self._timing, self.is_active = (Turns(), Tally()), True
            self._size = self._most = size
        return result

    def _decide(self, turns: Turns[float], tally: Tally) -> None:
        self._timing, self.is_active = None, False
        if not tally.has_won(turns):
            self.until_look = _SELDOM
            for graph in self._graphs:
                graph.beats_eager = True
            return
        ours, eagers = (seconds * 1e3 for seconds in tally.medians())
        reason = f"a whole call took {ours:.3g} ms with its engines, and {eagers:.3g} ms in eager"
        growth, self.until_look = self._most / self._size if self._size else 1, 0
        for graph, elements in self._graphs.items():
            graph.leave_to_the_host(reason, math.ceil(elements * growth))


def _elements(values: Any, depth: int = 3) -> int:
    """It looks only so deep, since a container may hold itself."""
    count = 0
    for value in values:
        if isinstance(value, torch.Tensor):
            count += value.numel()
        elif depth and type(value) in (list, tuple, dict):
            count += _elements(value.values() if type(value) is dict else value, depth - 1)
    return count
