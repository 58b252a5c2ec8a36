"""Runs each of `architectures` against eager: `python -m benchmarks.model_sweep`.

Exits with 1 if a model differs from eager. Rows are kept in `--results`, so a run can resume.
"""

import argparse
import json
import sys
import warnings
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor

import fxsplit_backend as fxsplit
from benchmarks.architectures import ARCHITECTURES
from fxsplit_backend._torch import tree_leaves
from fxsplit_backend.verify.measures import relative_error

TOLERANCE = 1e-4
#: The share of its FLOPs that a model should have on the engine.
ENOUGH = 0.95
_SCHEMA = 1


@dataclass(frozen=True)
class Row:
    """`share` is that of the FLOPs which the engine computed. `refusals` has (op, reason)."""

    name: str
    error: float
    share: float
    graphs: int
    pieces: int
    refusals: list[tuple[str, str]]


def measure(name: str, target: str, *, dynamic: bool = False) -> Row:
    """With `verify` off. A call that an engine declines raises its warning."""
    architecture = ARCHITECTURES[name]
    model = architecture.build()
    calls = [architecture.inputs(step if dynamic else 0) for step in range(2)]
    options = {"targets": [target], "verify": False, "on_error": "raise"}
    torch.compiler.reset()
    compiled = torch.compile(model, backend="fxsplit", options=options, dynamic=dynamic)
    errors = []
    with torch.no_grad(), fxsplit.record() as report, warnings.catch_warnings():
        warnings.simplefilter("error", fxsplit.FxsplitWarning)
        for call in calls:
            pairs = zip(_tensors(compiled(**call)), _tensors(model(**call)), strict=True)
            errors += [relative_error(got, want) for got, want in pairs]
    graphs = report.to_dict()["graphs"]
    pieces = [piece for graph in graphs for piece in graph["pieces"]]
    work = [(p["flops"] * p["calls"]["engine"], p["flops"] * p["calls"]["host"]) for p in pieces]
    on_engine, on_host = map(sum, zip(*work, strict=True))
    refusals = [r for graph in graphs for r in graph["refusals"] if r["rule"] == "target"]
    return Row(
        name,
        error=max(errors),
        share=on_engine / (on_engine + on_host),
        graphs=len(graphs),
        pieces=len(pieces),
        refusals=list(dict.fromkeys((r["op"], r["reason"]) for r in refusals)),
    )


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def page(rows: list[Row], target: str) -> str:
    template = Path(__file__).with_name("models.md.jinja").read_text()
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        rows=rows,
        kinds={name: architecture.kind for name, architecture in ARCHITECTURES.items()},
        equal=sum(row.error <= TOLERANCE for row in rows),
        enough=sum(row.share >= ENOUGH for row in rows),
        reasons=dict(refusal for row in rows for refusal in row.refusals),
        target=target,
        versions=", ".join(f"{p} {version(p)}" for p in ("torch", "transformers", target)),
    )


def _kept_rows(path: Path | None, header: str) -> dict[str, Row]:
    if path is None:
        return {}
    if not path.exists():
        path.write_text(header + "\n")
    first, *lines = path.read_text().splitlines() or [""]
    if first != header:
        sys.exit(f"{path} holds another sweep than {header}")
    return {row["name"]: Row(**row) for row in map(json.loads, lines)}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.model_sweep", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES, metavar="CLASS")
    add("--target", choices=("openvino", "onnxruntime"), default="openvino")
    add("--dynamic", action="store_true", help="compile for changing shapes, and change them")
    add("--results", type=Path, help="keep the rows here, and skip those that are there")
    add("--page", type=Path, help="write the table here, as Markdown")
    args = parser.parse_args()
    header = json.dumps({"schema": _SCHEMA, "target": args.target, "dynamic": args.dynamic})
    rows = _kept_rows(args.results, header)
    for name in (name for name in args.only if name not in rows):
        rows[name] = row = measure(name, args.target, dynamic=args.dynamic)
        print(f"{name}: error {row.error:.0e}, {row.share:.1%} on the engine, {row.pieces} pieces")
        if args.results:
            with args.results.open("a") as file:
                file.write(json.dumps(asdict(row)) + "\n")
    chosen = [rows[name] for name in args.only]
    if args.page:
        args.page.write_text(page(chosen, args.target))
    return 0 if all(row.error <= TOLERANCE for row in chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
