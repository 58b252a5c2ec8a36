"""How far a compiled model's results are from eager's, and how much of its work an engine did."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from benchmarks.trials import Outcome
from fxsplit_backend import Report
from fxsplit_backend._torch import tree_leaves
from fxsplit_backend.verify.measures import relative_error

TOLERANCE = 1e-4


def error_of(got: Any, want: Any) -> float:
    """The largest among the tensors of two nested results."""
    tensors = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (got, want))
    return max(relative_error(*pair) for pair in zip(*tensors, strict=True))


def figures_of(report: Report, error: float) -> dict[str, Any]:
    """`share` is that of the FLOPs which an engine computed. `refusals` has (op, reason)."""
    graphs = report.to_dict()["graphs"]
    pieces = [piece for graph in graphs for piece in graph["pieces"]]
    on_engine, on_host = (
        sum(p["flops"] * p["calls"][k] for p in pieces) for k in ("engine", "host")
    )
    refusals = [r for graph in graphs for r in graph["refusals"] if r["rule"] == "target"]
    return {
        "error": error,
        "share": on_engine and on_engine / (on_engine + on_host),
        "graphs": len(graphs),
        "pieces": len(pieces),
        "refusals": list(dict.fromkeys((r["op"], r["reason"]) for r in refusals)),
    }


def passing(figures: dict[str, Any], tolerance: float = TOLERANCE) -> dict[str, Any]:
    """The same figures. Raises unless an engine ran, and the results are eager's."""
    if not figures["error"] <= tolerance:
        raise AssertionError(f"it differs from eager by {figures['error']:.1e}")
    if not figures["share"]:
        raise AssertionError("no engine ran")
    return figures


def show(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Prints a line for each as it comes, and then their count."""
    shown = []
    for outcome in outcomes:
        words = f"FAILED: {outcome.failure}" if outcome.failure else _LINE.format(**outcome.figures)
        print(f"{outcome.name}, {outcome.seconds:.0f} s: {words}", flush=True)
        shown.append(outcome)
    failed = [outcome.name for outcome in shown if outcome.failure]
    print(f"{len(shown) - len(failed)} of {len(shown)} passed", *failed, sep="\nfailed: ")
    return shown


_LINE = "error {error:.0e}, {share:.1%} on the engine, {graphs} graph(s), {pieces} piece(s)"
