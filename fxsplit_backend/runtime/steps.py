"""A plan as a list of steps over one list of values: the arguments, then each piece's results."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule

from fxsplit_backend.graph.arguments import Picker, picker
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.plan.cut import cut, function_between
from fxsplit_backend.runtime.piece import AccPiece, HostPiece
from fxsplit_backend.runtime.threads import Threads, threads_for
from fxsplit_backend.runtime.tuning import Tuner

Runner = HostPiece | AccPiece | Tuner


@dataclass(frozen=True)
class Step:
    """`take` picks the piece's arguments. No later step needs the values at `last_uses`."""

    piece: Piece
    runner: Runner
    threads: Threads
    take: Picker
    last_uses: list[int]


@dataclass(frozen=True)
class Schedule:
    """`outputs` gives the graph's results from the values."""

    plan: Plan
    steps: tuple[Step, ...]
    outputs: Picker


def schedule_of(plan: Plan, runner_for: Callable[[Piece, GraphModule], Runner]) -> Schedule:
    root = cut(plan, return_tuple=True)
    calls = root.graph.find_nodes(op="call_module")
    values = [*root.graph.find_nodes(op="placeholder"), *(n for call in calls for n in call.users)]
    position = {node: index for index, node in enumerate(values)}
    last_user = {node: max(node.users) for call in calls for node in call.args}
    beside_engines = any(piece.has_own_threads for piece in plan.pieces)
    steps = tuple(
        Step(
            piece,
            runner_for(piece, getattr(root, piece.name)),
            threads_for(piece, beside_engines),
            take=picker([position[node] for node in call.args]),
            last_uses=[position[n] for n in call.args if last_user[n] is call],
        )
        for piece, call in zip(plan.pieces, calls, strict=True)
    )
    return Schedule(plan, steps, function_between(root, values, root.graph.output_node().args[0]))
