"""Sends whole acc pieces to the host: the idle, the small, and those past the allowed count."""

from torch.fx import Node

from fxsplit_backend.graph.values import is_view, unpacked_from
from fxsplit_backend.graph.work import flops
from fxsplit_backend.options import Options
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.data import Rule, Run


def drop_idle_runs(runs: list[Run], assignment: Assignment) -> bool:
    """Returns whether any run moved."""
    idle = [run for run in runs if run[0] is not None and all(map(_is_free, run[1]))]
    for run in idle:
        _to_host(run, assignment, "views", "its piece would only make views, which cost nothing")
    return bool(idle)


def _is_free(node: Node) -> bool:
    return is_view(node) or unpacked_from(node) is not None


def apply_limits(runs: list[Run], assignment: Assignment, options: Options) -> bool:
    """Returns whether any run moved."""
    acc = [run for run in runs if run[0] is not None]
    least, most = options.min_acc_module_size, options.max_acc_splits
    small = [run for run in acc if len(run[1]) < least]
    for run in small:
        reason = f"its piece has {len(run[1])} node(s), and min_acc_module_size is {least}"
        _to_host(run, assignment, "min_acc_module_size", reason)
    if small or most < 0 or len(acc) <= most:
        return bool(small)
    if options.on_error == "raise":
        raise ValueError(f"the graph needs {len(acc)} acc pieces, and max_acc_splits is {most}")
    by_work = sorted(acc, key=lambda run: (sum(map(flops, run[1])), len(run[1])), reverse=True)
    for run in by_work[most:]:
        reason = f"max_acc_splits is {most}, and its piece is among those with the least work"
        _to_host(run, assignment, "max_acc_splits", reason)
    return True


def _to_host(run: Run, assignment: Assignment, rule: Rule, reason: str) -> None:
    for node in run[1]:
        assignment.to_host(node, rule, reason)
