"""Advice that no new plan shows: on eager code, slow calls, recompiles, padding and precision."""

import itertools
import json
import re
from collections.abc import Iterator

from fxsplit_backend.graph.origin import library_of
from fxsplit_backend.report import breaks, times
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.ranking import SUMS
from fxsplit_backend.report.words import listed, percent
from fxsplit_backend.runtime.events import WITH_GRADIENTS
from fxsplit_backend.runtime.padding import RESULTS
from fxsplit_backend.tuning.timer import MARGIN

#: With fewer bytes of weights, int8 gains little.
_WORTH_QUANTIZING = 16 << 20


def with_others(report: Json, planned: list[Json]) -> list[Json]:
    """All the advice, the weightiest first. Code in eager has no count of FLOPs, and leads."""
    in_eager = _on_gradients(report), _on_slow_calls(report), _on_eager_code(report)
    others = _on_padding(report), _on_recompiles(report, planned), _on_precision(report)
    rest = sorted([*planned, *itertools.chain(*others)], key=lambda item: -item["gain"])
    first = {item["text"]: item for item in itertools.chain(*in_eager)}
    return [*first.values(), *rest]


def _item(kind: str, text: str, subject: str = "", gain: float = 0, **options: str | bool) -> Json:
    found = {"text": text, "obstacles": [{"kind": kind, "subject": subject}], "options": options}
    figures = dict.fromkeys(SUMS, 0) | {"gain": gain}
    return {**found, "graphs": [], "sources": [subject] if subject else [], **figures}


def _on_gradients(report: Json) -> Iterator[Json]:
    for each in report["eager_calls"]:
        if each["reason"] == WITH_GRADIENTS:
            text = f"To serve {each['model']}, call it under torch.no_grad() or "
            yield _item("gradients", f"{text}torch.inference_mode(): it would then be compiled.")


def _on_slow_calls(report: Json) -> Iterator[Json]:
    for index, whole in times.whole_calls(report):
        if whole["compiled"] > whole["eager"] * MARGIN:
            name = report["graphs"][index]["model"]["name"]
            text = f"Do not compile {name} for calls this small,"
            text += " or use fxsplit.accelerate(model), which leaves it to eager if that is faster."
            yield _item("slow_call", text)


def _on_eager_code(report: Json) -> Iterator[Json]:
    for each in report["graph_breaks"]:
        where, functions = each["source"] or "", " and ".join(each["runs_in_eager"])
        plain = [m for m in each["models"] if not m["is_accelerated"]]
        has_layers = "forward" in functions or breaks.is_recurrent(each)
        names = listed([model["name"] for model in plain if model["is_module"] or has_layers])
        instead = f"Use fxsplit.accelerate(model) in the place of torch.compile for {names}"
        if breaks.is_recurrent(each):
            if names:
                text = f"{instead}: that would put its recurrent layers on an engine."
                yield _item("recurrent", text, where)
        elif functions and breaks.is_the_limit(each):
            text = "Set torch._dynamo.config.recompile_limit = 64, say, and start afresh"
            text += f": that would compile the further kinds of call of {functions}."
            yield _item("recompile_limit", text, where)
        elif functions:
            if names:
                text = f"{instead}: that would compile the layers that {functions} calls."
                yield _item("eager_code", text, where)
            if not library_of(each["file"] or ""):
                remedy = breaks.remedy(each) or "remove the graph break"
                text = f"At {where or 'its line'}, {remedy}: that would let Dynamo compile "
                yield _item("eager_code", f"{text}{functions}.", where)


def _on_recompiles(report: Json, planned: list[Json]) -> Iterator[Json]:
    """Only if the targets that a graph for one shape reaches are known to take any."""
    graphs = [report["graphs"][i] for i, why in times.recompiles(report) if "size mismatch" in why]
    kinds = {obstacle["kind"] for item in planned for obstacle in item["obstacles"]}
    if "symbolic_sizes" not in kinds and any(map(_takes_any_shape, graphs)):
        text = "Use fxsplit.accelerate(model), or torch.compile(..., dynamic=True): the first graph"
        yield _item("recompile", f"{text} would then serve the later shapes too.")


def _takes_any_shape(graph: Json) -> bool:
    is_symbolic = any(re.search(r"\bs\d", node["value"]) for node in graph["nodes"])
    return is_symbolic or set(graph["targets"]) <= {"openvino", "onnxruntime", "inductor", "eager"}


def _on_padding(report: Json) -> Iterator[Json]:
    """Only if the piece's results are the call's, and so not after a cut or a graph break."""
    last = (graph["pieces"][-1] for graph in report["graphs"] if graph["pieces"])
    notes = [piece["notes"].get("padding", {}) for piece in last]
    shares = [note["share_of_work_to_skip"] for note in notes if note.get("kept_by") == RESULTS]
    if shares and not report["graph_breaks"]:
        text = "If nothing reads the states at the positions that attention masks out, pass the "
        text += f"options {json.dumps({'skip_padding': True})}: that would skip "
        text += f"{percent(max(shares))} of the linear layers' work on padded calls."
        yield _item("padding", text, gain=max(shares), skip_padding=True)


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
