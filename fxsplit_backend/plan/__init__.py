"""Planning: from a graph with traced values to pieces and refusals. Pure and deterministic."""

from collections.abc import Sequence

from torch.fx import GraphModule

from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.options import ACC_PREFIX, Options
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.data import Piece, Plan, Refusal, Run
from fxsplit_backend.plan.gain import drop_islands
from fxsplit_backend.plan.groups import Groups, settle_groups
from fxsplit_backend.plan.limits import apply_limits, drop_idle_runs
from fxsplit_backend.plan.moves import extend_run, move_non_tensor_producers
from fxsplit_backend.plan.order import dependencies
from fxsplit_backend.plan.schedule import schedule
from fxsplit_backend.plan.stages import in_stages
from fxsplit_backend.plan.support import assign
from fxsplit_backend.target import Target

__all__ = ["Piece", "Plan", "Refusal", "make_plan"]


def make_plan(
    graph: GraphModule,
    targets: Sequence[Target],
    options: Options,
    *,
    culprits: Sequence[Refusal] = (),
    lowered: bool = True,
    extend: str | None = None,
) -> Plan:
    """Plan `graph`, keeping `culprits` on the host.

    `lowered` says that engines will compile the pieces. `extend` names an acc piece to grow.
    """
    assignment = assign(graph, targets, options, culprits)
    needs = dependencies(assignment)

    def arrange() -> tuple[list[Run], Groups]:
        while True:
            groups = settle_groups(assignment, needs, options)
            runs = schedule(assignment, needs, groups)
            if options.move_non_tensor_nodes_on_boundary:
                runs = move_non_tensor_producers(runs, assignment, needs)
            if not (lowered and drop_idle_runs(runs, assignment)):
                return runs, groups

    runs, groups = arrange()
    by_gain = lowered and options.targets == "auto" and not options.require_full
    while by_gain and drop_islands(runs, assignment):
        runs, _ = arrange()
    before_limits, supported = runs, dict(assignment.target_of)
    while apply_limits(runs, assignment, options) or (by_gain and drop_islands(runs, assignment)):
        runs, _ = arrange()
    if extend is not None:
        number = _number_of(extend, _named(runs, options))
        runs = extend_run(runs, number, assignment, needs, groups, supported)
    if options.max_acc_splits < 0:
        runs, before_limits = (in_stages(each, graph.graph) for each in (runs, before_limits))
    plan = Plan(
        graph=graph,
        targets=tuple(targets),
        pieces=_named(runs, options),
        pieces_before_limits=_named(before_limits, options),
        refusals=assignment.refusals(),
        sizes=frozenset(assignment.sizes),
    )
    if options.require_full:
        _require_full(plan, assignment)
    return plan


def _named(runs: list[Run], options: Options) -> tuple[Piece, ...]:
    return tuple(
        Piece(
            name=f"{options.non_acc_submodule_name if target is None else ACC_PREFIX}{number}",
            target=target,
            nodes=tuple(nodes),
        )
        for number, (target, nodes) in enumerate(runs)
    )


def _number_of(name: str, pieces: Sequence[Piece]) -> int:
    acc = {piece.name: number for number, piece in enumerate(pieces) if piece.target is not None}
    if name not in acc:
        raise ValueError(f"cannot extend {name!r}: the acc pieces are {', '.join(acc) or 'none'}")
    return acc[name]


def _require_full(plan: Plan, assignment: Assignment) -> None:
    on_host = {node.name for node, target in assignment.target_of.items() if target is None}
    refusals = [r for r in plan.refusals if r.node in on_host and r.rule != "views"]
    if refusals:
        count = len({refusal.node for refusal in refusals})
        lines = "".join(f"\n  {refusal}" for refusal in refusals)
        raise FxsplitError(f"require_full is set, but {count} node(s) stay on the host:{lines}")
