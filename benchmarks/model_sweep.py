"""Runs each of `architectures` against eager: `python -m benchmarks.model_sweep`.

Exits with 1 if a model differs from eager, runs on no engine, or passes the time limit.
"""

import argparse
import sys
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import torch

import fxsplit_backend as fxsplit
from benchmarks import trials
from benchmarks.agreement import TOLERANCE, error_of, figures_of, passing, rounding_of, show
from benchmarks.architectures import ARCHITECTURES, at_real_depth

#: The share of its FLOPs that a model should have on the engine.
ENOUGH = 0.95


def measure(
    name: str, target: str, *, dynamic: bool = False, settings: dict[str, Any] | None = None
) -> dict[str, Any]:
    """With `verify` off. A call that an engine declines raises its warning."""
    architecture = ARCHITECTURES[name]
    model = architecture.build(**settings or {})
    calls = [architecture.inputs(step if dynamic else 0) for step in range(2)]
    options = {"targets": [target], "verify": False, "on_error": "raise", "cache_dir": None}
    torch.compiler.reset()
    compiled = torch.compile(model, backend="fxsplit", options=options, dynamic=dynamic)
    with torch.no_grad(), fxsplit.record() as report, warnings.catch_warnings():
        warnings.simplefilter("error", fxsplit.FxsplitWarning)
        error = max(error_of(compiled(**call), model(**call)) for call in calls)
        figures = figures_of(report, error)
        return passing(figures, lambda: rounding_of(model, calls, lambda m, call: m(**call)))


def page(rows: list[dict[str, Any]], target: str) -> str:
    template = Path(__file__).with_name("models.md.jinja").read_text()
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        rows=rows,
        kinds={name: architecture.kind for name, architecture in ARCHITECTURES.items()},
        equal=sum(row["error"] <= TOLERANCE for row in rows),
        enough=sum(row["share"] >= ENOUGH for row in rows),
        reasons=dict(refusal for row in rows for refusal in row["refusals"]),
        target=target,
        versions=", ".join(f"{p} {version(p)}" for p in ("torch", "transformers", target)),
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.model_sweep", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES, metavar="CLASS")
    add("--target", choices=("openvino", "onnxruntime"), default="openvino")
    add("--dynamic", action="store_true", help="compile for changing shapes, and change them")
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--deep", action="store_true", help="at real depth, with each attention")
    depth.add_argument("--page", type=Path, help="write the table here, as Markdown")
    trials.add_arguments(parser, limit=600)
    args = parser.parse_args()
    way = f"on {args.target}" + ", dynamic" * args.dynamic
    chosen = {
        f"{name}{variant} {way}": partial(
            measure, name, args.target, dynamic=args.dynamic, settings=settings
        )
        for name in dict.fromkeys(args.only)
        for variant, settings in (at_real_depth(name) if args.deep else {"": {}}).items()
    }
    outcomes = {outcome.name: outcome for outcome in show(trials.run_all(chosen, args))}
    if any(outcome.failure for outcome in outcomes.values()):
        return 1
    if args.page:
        rows = [{"name": name, **outcomes[f"{name} {way}"].figures} for name in args.only]
        args.page.write_text(page(rows, args.target))
    return 0


if __name__ == "__main__":
    sys.exit(main())
