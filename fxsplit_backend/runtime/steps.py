"""A plan as a list of steps over one list of values: the arguments, then each piece's results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend._torch import HigherOrderOperator
from fxsplit_backend.graph.arguments import Picker, picker
from fxsplit_backend.graph.values import SAVED
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.plan.cut import cut, function_between
from fxsplit_backend.runtime.piece import AccPiece, HostPiece, Outcome
from fxsplit_backend.runtime.threads import with_threads

Runner = HostPiece | AccPiece
Run = Callable[[Sequence[Any]], Outcome]


@dataclass(frozen=True)
class Step:
    """`run` is the runner's, on the right threads, and `take` picks its arguments from the values.

    No later step needs the values at `last_uses`.
    """

    piece: Piece
    runner: Runner
    run: Run
    take: Picker
    last_uses: list[int]
    #: Whether `run` has yet to choose the piece's target.
    is_autotuned: bool


@dataclass(frozen=True)
class Schedule:
    """`outputs` gives the graph's results from the values.

    One that `is_plain` has no acc piece, and no operator that the host runs in a way of its own.
    """

    plan: Plan
    steps: list[Step]
    outputs: Picker
    is_plain: bool


def schedule_of(
    plan: Plan, runner_for: Callable[[Piece, GraphModule], tuple[Runner, Run | None]]
) -> Schedule:
    """`runner_for` also gives the function that autotunes the piece, if any does."""
    root = cut(plan, return_tuple=True, deferred=True)
    calls = root.graph.find_nodes(op="call_module")
    values = [*root.graph.find_nodes(op="placeholder"), *(n for call in calls for n in call.users)]
    position = {node: index for index, node in enumerate(values)}
    last_user = {node: max(node.users) for node in {n for call in calls for n in call.args}}
    beside_engines = any(piece.has_own_threads for piece in plan.pieces)
    steps = []
    for piece, call in zip(plan.pieces, calls, strict=True):
        runner, autotune = runner_for(piece, module := getattr(root, piece.name))
        run = with_threads(piece, module, autotune or runner.run, beside_engines)
        take = picker([position[node] for node in call.args])
        ours = [node for node in call.args if node.args or node.meta.get(SAVED)]
        last_uses = [position[node] for node in ours if last_user[node] is call]
        steps.append(Step(piece, runner, run, take, last_uses, autotune is not None))
    outputs = function_between(root, values, root.graph.output_node().args[0])
    is_plain = all(piece.target is None for piece in plan.pieces) and not any(
        isinstance(node.target, HigherOrderOperator) for node in plan.graph.graph.nodes
    )
    return Schedule(plan, steps, outputs, is_plain)
