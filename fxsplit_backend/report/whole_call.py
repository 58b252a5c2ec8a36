"""Times a short call of a compiled module against eager, with the call's own cost.

An engine may beat PyTorch at a piece, and yet lose more than that in the guards and at the cuts.
"""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Sequence

from fxsplit_backend._torch import frames
from fxsplit_backend._torch.calls import CompiledCall, unwatched
from fxsplit_backend._torch.profiler import after_compiled_call, is_recording
from fxsplit_backend.graph.values import acts_on_the_world, is_opaque, is_random, tensors_of
from fxsplit_backend.plan import Plan
from fxsplit_backend.runtime.events import OWN, GraphNotes, unheard, working
from fxsplit_backend.runtime.piece import PLANNED_FOR_HOST
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.tuning.timer import timed

#: It comes after so many calls in a row with no fallback, and again as these grow fourfold.
_STEADY_CALLS = [20 * 4**power for power in range(16)]
#: To repeat a longer call would hold the program up. If a repeat takes that, there is no figure.
_LONGEST_SECONDS = 5e-3
#: The first half of a turn is not scored: the other side's data and threads are in its way.
_ROUNDS, _TURN = 3, 6


class WholeCall:
    """Of a graph under one plan. `seconds` has the latest times, "compiled" and "eager"."""

    def __init__(self, graph: GraphNotes, plan: Plan) -> None:
        self._graph, self._plan, self._steady_calls = graph, plan, 0
        self.seconds: dict[str, float] | None = None
        #: The least that its pieces have taken in a call.
        self.quickest = math.inf

    def graph_ran(self, reasons: Sequence[str | None]) -> None:
        """If it is due, has the call under way repeated when it ends, unless that could show."""
        is_steady = {None, PLANNED_FOR_HOST}.issuperset(reasons)
        self._steady_calls = (self._steady_calls + 1) * is_steady
        if self._steady_calls not in _STEADY_CALLS or self.quickest > _LONGEST_SECONDS:
            return
        if WORKER.jobs or WORKER.waits or is_recording() or not self._has_no_effects():
            return
        call = CompiledCall.innermost()
        if call and call.is_of(self._graph.tracing.function) and (repeats := call.repeats()):
            after_compiled_call(functools.partial(self._time, *repeats))

    def _has_no_effects(self) -> bool:
        convention, nodes = self._graph.captured.convention, self._plan.graph.graph.nodes
        targets = (piece.target for piece in self._plan.pieces if piece.target)
        return (
            self._graph.is_the_whole_call
            and convention is not None
            and not (convention.written or convention.grad_mode is not None)
            and all(target.abilities.is_timed_on_cpu for target in targets)
            and not any(is_opaque(n) or is_random(n) or acts_on_the_world(n) for n in nodes)
            and all(tensor.is_cpu for node in nodes for tensor in tensors_of(node))
        )

    def _time(self, compiled: Callable[[], object], eager: Callable[[], object]) -> None:
        if frames.is_traced():
            return
        times: dict[str, list[float]] = {"eager": [], "compiled": []}
        # The program's own call is over, and must not fail for a measurement.
        with working(OWN), unheard(), contextlib.suppress(Exception):
            for side, function in [("eager", eager), ("compiled", compiled)] * _ROUNDS:
                with unwatched(compiles=function is compiled):
                    for place in range(_TURN):
                        seconds = timed(function)[1]
                        if place and seconds > _LONGEST_SECONDS:
                            return
                        times[side] += [seconds] * (place >= _TURN // 2)
            self.seconds = {side: statistics.median(each) for side, each in times.items()}
