"""How far a compiled model's results are from eager's, and how much of its work an engine did."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.trials import Outcome
from fxsplit_backend import Report
from fxsplit_backend._torch import tree_leaves, tree_map_only
from fxsplit_backend.verify.measures import relative_error

TOLERANCE = 1e-4
#: A model that magnifies rounding may differ by this many times eager's own error in float32.
_MARGIN = 4
#: More is no rounding, and excuses nothing.
_MOST_ROUNDING = 1e-3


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


def rounding_of(model: nn.Module, calls: Sequence[Any], run: Callable[[Any, Any], Any]) -> float:
    """How far eager's results are from those in float64, to which this converts the model."""
    narrow = [run(model, call) for call in calls]
    wide = [run(model.double(), call) for call in _floats_as(torch.float64, list(calls))]
    return error_of(_floats_as(torch.float32, narrow), _floats_as(torch.float32, wide))


def _floats_as(dtype: torch.dtype, values: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def passing(figures: dict[str, Any], rounding: Callable[[], float] = lambda: 0) -> dict[str, Any]:
    """The figures, with the error that was `allowed`. Raises past that, or if no engine ran.

    `rounding` gives a `rounding_of`, and is called only for an error past `TOLERANCE`.
    """
    error, allowed = figures["error"], TOLERANCE
    if error > allowed and (own := rounding()) < _MOST_ROUNDING:
        allowed = max(allowed, _MARGIN * own)
    if not error <= allowed:
        raise AssertionError(f"it differs from eager by {error:.1e} (allowed {allowed:.1e})")
    if not figures["share"]:
        raise AssertionError("no engine ran")
    return figures | {"allowed": allowed}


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


_LINE = (
    "error {error:.1e} (allowed {allowed:.1e}), {share:.1%} on the engine, {graphs} graph(s), "
    "{pieces} piece(s)"
)
