"""Advice that no new plan shows: on eager code, recompiles, padding and precision."""

import itertools
import json
import re
from collections.abc import Iterator

from fxsplit_backend.report import breaks, times
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.words import percent
from fxsplit_backend.runtime.padding import RESULTS

#: With fewer bytes of weights, int8 gains little.
_WORTH_QUANTIZING = 16 << 20


def around(report: Json, planned: list[Json]) -> list[Json]:
    """All the advice, best first."""
    later = _on_recompiles(report), _on_padding(report), _on_precision(report)
    return [*_on_eager_code(report), *planned, *itertools.chain(*later)]


def _item(kind: str, text: str, subject: str = "", **options: str | bool) -> Json:
    figures = dict.fromkeys(("pieces_before", "pieces_after", "nodes", "flops_share", "gain"), 0)
    found = {"text": text, "obstacles": [{"kind": kind, "subject": subject}], "options": options}
    return {**found, "graphs": [], "sources": [subject] if subject else [], **figures}


def _on_eager_code(report: Json) -> Iterator[Json]:
    for each in report["graph_breaks"]:
        if functions := " and ".join(each["runs_in_eager"]):
            where, remedy = each["source"] or "", breaks.remedy(each) or "remove the graph break"
            if breaks.is_the_limit(each):
                text = "Set torch._dynamo.config.recompile_limit = 64, say, and start afresh"
                text += f": that would compile the further kinds of call of {functions}."
                yield _item("recompile_limit", text, where)
            else:
                text = f"At {where or 'its line'}, {remedy}: that would let Dynamo compile "
                text += f"{functions}. fxsplit.accelerate(model) compiles any blocks inside it."
                yield _item("eager_code", text, where)


def _on_recompiles(report: Json) -> Iterator[Json]:
    if any(re.search("size mismatch", cause) for _, cause in times.recompiles(report)):
        text = "Use fxsplit.accelerate(model), or torch.compile(..., dynamic=True): the first graph"
        yield _item("recompile", f"{text} would then serve the later shapes too.")


def _on_padding(report: Json) -> Iterator[Json]:
    """Only if the piece's results are the call's, and so not after a cut or a graph break."""
    last = (graph["pieces"][-1] for graph in report["graphs"] if graph["pieces"])
    notes = [piece["notes"].get("padding", {}) for piece in last]
    shares = [note["share_of_work_to_skip"] for note in notes if note.get("kept_by") == RESULTS]
    if shares and not report["graph_breaks"]:
        text = "If nothing reads the states at the positions that attention masks out, pass the "
        text += f"options {json.dumps({'skip_padding': True})}: that would skip "
        text += f"{percent(max(shares))} of the linear layers' work on padded calls."
        yield _item("padding", text, skip_padding=True)


def _on_precision(report: Json) -> Iterator[Json]:
    pieces = [piece for graph in report["graphs"] for piece in graph["pieces"]]
    served = [
        p for p in pieces if p["target"] in ("openvino", "onnxruntime") and p["calls"]["engine"]
    ]
    in_floats = all(
        "precision" not in piece["notes"]
        and not re.search("_int_mm|quantize", " ".join(piece["ops"]))
        for piece in pieces
    )
    if in_floats and sum(piece["weight_bytes"] for piece in served) >= _WORTH_QUANTIZING:
        text = f"If an error of 0.1 will do, pass the options {json.dumps({'precision': 'int8'})}"
        text += " and make typical calls inside fxsplit.warm_up(): layers would then run in int8."
        yield _item("precision", text, precision="int8")
