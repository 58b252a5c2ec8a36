"""Finds the nodes that make a piece fail, by lowering halves of it.

Each half gets the host's exact values as inputs, so a fault in one half cannot blame the other.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from fxsplit_backend.cut import ORIGINAL, Excerpt
from fxsplit_backend.errors import Declined
from fxsplit_backend.plan.sizes import find_sizes
from fxsplit_backend.plan.values import is_call, op_name, unpacked_from, value_of
from fxsplit_backend.runtime import trial
from fxsplit_backend.runtime.trial import Fault, Frozen
from fxsplit_backend.target import Target

#: With this many kinds of operator guilty and nothing innocent, the engine itself is at fault.
_HOPELESS = 3


@dataclass(frozen=True)
class Culprit:
    """A node of the planned graph, and the smallest graph found that shows its fault."""

    node: Node
    fault: Fault
    module: GraphModule
    args: tuple[Any, ...]
    frozen: Frozen


def find_culprits(
    target: Target, module: GraphModule, frozen: Frozen, args: Sequence[Any], fault: Fault
) -> list[Culprit] | None:
    """The guilty nodes of a graph that showed `fault`, or None if the engine can run none of it."""
    search = _Search(target, module, frozen, args)
    if not search.steps:
        return None
    whole = Culprit(search.steps[-1][0].meta[ORIGINAL], fault, module, tuple(args), frozen)
    search.narrow(0, len(search.steps), whole)
    return None if search.hopeless else search.culprits


class _Search:
    def __init__(
        self, target: Target, module: GraphModule, frozen: Frozen, args: Sequence[Any]
    ) -> None:
        self._target, self._module = target, module
        placeholders = module.graph.find_nodes(op="placeholder")
        self._weights = {placeholders[position]: weight for position, weight in frozen.items()}
        self._sizes = set(filter(is_call, find_sizes(module.graph)))
        steps: dict[Node, list[Node]] = {}
        for node in module.graph.nodes:
            if is_call(node) and node not in self._sizes:
                steps.setdefault(unpacked_from(node) or node, []).append(node)
        #: Each step is an operator and the nodes that unpack its result.
        self.steps = list(steps.values())
        interpreter = Interpreter(module, garbage_collect_values=False)
        with trial.RandomState(module):
            interpreter.run(*args)
        self._values = interpreter.env
        self._any_passed = False
        self.culprits: list[Culprit] = []

    @property
    def hopeless(self) -> bool:
        kinds = {op_name(culprit.node) for culprit in self.culprits}
        return not self._any_passed and len(kinds) >= _HOPELESS

    def narrow(self, start: int, stop: int, suspect: Culprit) -> None:
        """Find the culprits in steps [start, stop), where `suspect` shows that there is one."""
        if stop - start == 1:
            self.culprits.append(suspect)
            return
        middle, found = (start + stop) // 2, False
        for half in ((start, middle), (middle, stop)):
            if not self.hopeless and (inner := self._probe(*half)) is not None:
                found = True
                self.narrow(*half, inner)
        if not found and not self.hopeless:
            self.culprits.append(self._across(start, middle, stop) or suspect)

    def _across(self, start: int, middle: int, stop: int) -> Culprit | None:
        """Both halves pass, so nodes fail only together: blame the one that completes the set."""
        ends = range(middle + 1, stop)
        first = bisect.bisect_left(ends, True, key=lambda end: self._probe(start, end) is not None)
        return self._probe(start, ends[first]) if first < len(ends) else None

    def _probe(self, start: int, stop: int) -> Culprit | None:
        """Lower and check steps [start, stop) alone. A failure is laid on the last of them."""
        nodes = [node for step in self.steps[start:stop] for node in step]
        inside = set(nodes)
        results = [n for n in nodes if not inside.issuperset(n.users) and value_of(n) is not None]
        excerpt = Excerpt(nodes, self._sizes)
        part = excerpt.finish(self._module, tuple(results))
        args = tuple(self._values[node] for node in excerpt.inputs)
        frozen = {i: self._weights[n] for i, n in enumerate(excerpt.inputs) if n in self._weights}
        outcome: Any = trial.lower(self._target, part, frozen, args)
        if not isinstance(outcome, Fault):
            try:
                with trial.RandomState(part):
                    outcome = trial.check(
                        outcome, part, frozen, args, trial.run_on_host(part, args)
                    )
            except Declined:
                return None
        if not isinstance(outcome, Fault):
            self._any_passed = True
            return None
        return Culprit(self.steps[stop - 1][0].meta[ORIGINAL], outcome, part, args, frozen)
