"""Finds the nodes that make a piece fail, by lowering parts of it.

Each part gets the host's exact values as inputs, so a fault in one part cannot blame another.
"""

import bisect
from dataclasses import dataclass
from typing import Any

from torch.fx import Interpreter, Node

from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.graph.sizes import find_sizes
from fxsplit_backend.graph.values import is_call, is_view, unpacked_from, value_of
from fxsplit_backend.plan.cut import ORIGINAL, Excerpt
from fxsplit_backend.target import Spec, Target
from fxsplit_backend.targets.build import Example, Fault, build
from fxsplit_backend.verify.check import try_out
from fxsplit_backend.verify.side_by_side import generators_of

#: If this many other nodes fail alone too, and nothing has passed, the engine itself is at fault.
_WITNESSES = 3
#: Past this many unrelated faults in one piece, the engine is not trusted with the rest of it.
_MOST_FAULTS = 16
#: How many parts that tell nothing are halved, before further ones count as sound.
_MOST_DETOURS = 48
_STAGES = ("lower", "run", "compare")

#: Positions in `_Search.steps`, in graph order.
Steps = tuple[int, ...]


@dataclass(frozen=True)
class Failure:
    """A graph, and arguments on which the engine shows a fault."""

    fault: Fault
    example: Example


@dataclass(frozen=True)
class Culprit:
    """A node of the planned graph, by name, and the smallest failure found that holds it.

    If the node passes alone, `partner` is the other end of the shortest stretch that fails.
    """

    name: str
    partner: str | None
    failure: Failure


def find_culprits(target: Target, failure: Failure) -> list[Culprit]:
    """The guilty nodes. There are none if the fault is everywhere, or does not show again."""
    search = _Search(target, failure)
    culprits: list[Culprit] = []
    rest = tuple(range(len(search.steps)))
    for _ in range(_MOST_FAULTS):
        stretch = search.isolate(rest) if rest else None
        if stretch is None or search.nothing_works(stretch):
            return []
        found = dict(map(search.blame, [stretch, *search.repeats_of(stretch, rest)]))
        culprits += found.values()
        rest = tuple(step for step in rest if step > min(found) and step not in found)
        if not rest or not search.fails(rest):
            return culprits
    return []


class _Search:
    def __init__(self, target: Target, failure: Failure) -> None:
        self._target, self._module = target, failure.example.module
        graph = self._module.graph
        placeholders = graph.find_nodes(op="placeholder")
        self._weights = {placeholders[i]: weight for i, weight in failure.example.frozen.items()}
        self._sizes = set(filter(is_call, find_sizes(graph)))
        steps: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if is_call(node) and node not in self._sizes:
                steps.setdefault(unpacked_from(node) or node, []).append(node)
        #: Each step is an operator and the nodes that unpack its result.
        self.steps = list(steps.values())
        self._kinds = [step[0].target for step in self.steps]
        interpreter = Interpreter(for_the_host(self._module), garbage_collect_values=False)
        with RandomState(generators_of(self._module)):
            interpreter.run(*failure.example.args)
        twins = zip(graph.nodes, interpreter.graph.nodes, strict=True)
        self._values = {node: interpreter.env[twin] for node, twin in twins}
        self._passed_stages = _STAGES[: _STAGES.index(failure.fault.stage)]
        self._detours = 0
        self._tried: dict[Steps, Failure | None] = {tuple(range(len(steps))): failure}

    def fails(self, steps: Steps) -> bool:
        if steps not in self._tried:
            self._tried[steps] = self._try(steps)
        return self._tried[steps] is not None

    def isolate(self, steps: Steps) -> Steps | None:
        """The first stretch of failing `steps` that fails with nothing to spare at either end."""
        known = suspects = steps
        while len(suspects) > 1:
            middle = len(suspects) // 2
            if self.fails(suspects[:middle]):
                known = suspects = suspects[:middle]
            else:  # Taken on trust, which halves the lowerings. The last one tests it.
                suspects = suspects[middle:]
        if self.fails(suspects):
            return suspects
        # Nodes fail only together. Find the one that completes the set, then the one that opens it.
        stop = bisect.bisect_left(
            range(len(known)), True, 1, key=lambda end: self.fails(known[:end])
        )
        start = bisect.bisect_left(
            range(stop), True, 1, key=lambda begin: not self.fails(known[begin:stop])
        )
        stretch = known[start - 1 : stop]
        is_whole = len(stretch) == len(self.steps)
        return None if is_whole and self._try(stretch) is None else stretch

    def nothing_works(self, stretch: Steps) -> bool:
        if None in self._tried.values():
            return False
        others = [step for step in range(len(self.steps)) if step not in stretch]
        if len(others) <= _WITNESSES:
            return False  # It costs no more to name them all.
        # One of each kind of operator if there are enough kinds, since a fault often has one kind.
        kinds = {self._kinds[step]: step for step in others if not is_view(self.steps[step][0])}
        kinds.pop(self._kinds[stretch[0]], None)
        witnesses = dict.fromkeys([*kinds.values(), *reversed(others)])
        return all(self.fails((step,)) for step in list(witnesses)[:_WITNESSES])

    def repeats_of(self, stretch: Steps, steps: Steps) -> list[Steps]:
        """Later stretches of the same operators that fail too, as in each layer of a model."""
        kinds = [self._kinds[step] for step in stretch]
        later = steps[steps.index(stretch[-1]) + 1 :]
        windows = [
            later[i : i + len(stretch)] for i, s in enumerate(later) if self._kinds[s] == kinds[0]
        ]
        alike = [window for window in windows if [self._kinds[step] for step in window] == kinds]
        alike.sort(key=lambda window: self._written_as(window) != self._written_as(stretch))
        repeats = []
        for window in alike:
            if not self.fails(window):
                break
            repeats.append(window)
        return repeats

    def _written_as(self, stretch: Steps) -> Any:
        node = self.steps[stretch[0]][0]
        constants = [arg for arg in node.args if isinstance(arg, int | float | str)]
        return node.meta.get("stack_trace"), constants

    def blame(self, stretch: Steps) -> tuple[int, Culprit]:
        """A wrong value comes from the first of a stretch; any other fault, from the last."""
        failure = self._tried[stretch]
        assert failure is not None
        ends = stretch[0], stretch[-1]
        guilty, other = ends if failure.fault.stage == "compare" else ends[::-1]
        partner = None if guilty == other else self._name(other)
        return guilty, Culprit(self._name(guilty), partner, failure)

    def _name(self, step: int) -> str:
        return str(self.steps[step][0].meta[ORIGINAL])

    def _try(self, steps: Steps) -> Failure | None:
        nodes = [node for step in steps for node in self.steps[step]]
        inside = set(nodes)
        results = [n for n in nodes if not inside.issuperset(n.users) and value_of(n) is not None]
        excerpt = Excerpt(nodes, self._sizes)
        part = excerpt.finish(self._module, tuple(results))
        args = tuple(self._values[node] for node in excerpt.inputs)
        frozen = {i: self._weights[n] for i, n in enumerate(excerpt.inputs) if n in self._weights}
        example = Example(part, args, frozen)
        outcome = try_out(build(example.region(), Spec(self._target)), example)
        if isinstance(outcome, Fault) and outcome.stage not in self._passed_stages:
            return Failure(outcome, example)
        return None if outcome is None else self._try_halves(steps)

    def _try_halves(self, steps: Steps) -> Failure | None:
        """For a part that the engine declines, or that stops earlier than the whole piece did.

        That comes of where the part was cut, and says nothing about the fault.
        """
        self._detours += 1
        if len(steps) == 1 or self._detours > _MOST_DETOURS:
            return None
        halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
        return next((self._tried[half] for half in halves if self.fails(half)), None)
