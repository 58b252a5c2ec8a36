"""Reads a saved report, and checks that it is whole."""

import json
import math
from pathlib import Path
from types import NoneType
from typing import Any

from fxsplit_backend.report.data import SCHEMA
from fxsplit_backend.report.nodes import Json

# A shape is a type, a list of one shape, a dict of the keys that must be there, or a tuple of
# alternatives. Further keys are kept as they are. Earlier reports lack a key that ends in "?".
_TEXT = (str, NoneType)
_NUMBER = (int, float)
_BREAK = {"reason": str, "source": _TEXT, "code": _TEXT}
_PLANNED_PIECE = {
    "name": str,
    "target": _TEXT,
    "ops": dict,
    "nodes": [str],
    **dict.fromkeys(("flops", "flops_share", "bytes_in", "bytes_out", "weight_bytes"), _NUMBER),
    "max_calls_per_second": (*_NUMBER, NoneType),
}
_PIECE = {
    **_PLANNED_PIECE,
    "calls": {"engine": int, "host": int, "host_reasons": dict},
    "trial": ({"outcome": str, "detail": _TEXT}, NoneType),
    "notes": dict,
}
_REFUSAL = {
    **dict.fromkeys(("node", "op", "target", "reason", "rule"), str),
    **dict.fromkeys(("source", "module", "cause"), _TEXT),
    "chain": [str],
}
_NODE = {
    **dict.fromkeys(("name", "kind", "value"), str),
    **dict.fromkeys(("op", "module"), _TEXT),
    "inputs": [str],
    "source_index": (int, NoneType),
}
_SUPPORT = {
    "target": str,
    "op": str,
    "dtypes": [str],
    "supported": bool,
    "reason": _TEXT,
    "count": int,
    "arguments?": str,
    "nodes?": [str],
}
_MODEL = {"name": str}
_GRAPH = {
    "model?": _MODEL,
    "kind": str,
    "calls": int,
    "targets": [str],
    "graph_break": (_BREAK, NoneType),
    "pieces": [_PIECE],
    "pieces_before_limits": [_PLANNED_PIECE],
    "bottleneck": _TEXT,
    "refusals": [_REFUSAL],
    "support": [_SUPPORT],
    "nodes": [_NODE],
    "sources": [{"source": str, "code": str}],
}
_TABLE = {"title": str, "columns": [str], "rows": [list], "note": str, "searches": [str]}
_TIME = {
    **dict.fromkeys(("engines", "host", "cuts", "checks", "tracing", "outside"), _NUMBER),
    "earlier?": {"tracing": _NUMBER, "lowering": _NUMBER},
    "graphs": [
        {
            "trace_seconds": (*_NUMBER, NoneType),
            "cause": _TEXT,
            "whole_call?": ({"compiled": _NUMBER, "eager": _NUMBER}, NoneType),
        }
    ],
}
_REPORT = {
    "time?": (_TIME, NoneType),
    "eager_calls?": [{"model": str, "reason": str, "calls": int}],
    "origin": str,
    "bandwidth": _NUMBER,
    "advice": [{"text": str}],
    "graph_breaks": [{**_BREAK, "ends_graphs": [int], "runs_in_eager": [str], "models?": [_MODEL]}],
    "graphs": [_GRAPH],
    "attachments": [{**_TABLE, "node_facts": dict}],
}


def read(path: Path) -> Json:
    try:
        report = json.loads(path.read_bytes(), parse_float=_number, parse_constant=_number)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not JSON, the one format that can be loaded: {error}"
        ) from None
    if not isinstance(report, dict) or "schema" not in report:
        raise ValueError(f"{path} is not an fxsplit report: it has no 'schema'")
    if report["schema"] != SCHEMA:
        raise ValueError(f"{path} has schema {report['schema']!r}, and this fxsplit reads {SCHEMA}")
    if fault := _fault(report, _REPORT):
        raise ValueError(f"{path} is not a whole report: {fault.lstrip('.')}")
    return report


def _number(text: str) -> int | float:
    """JSON has one kind of number, so 2.0 is 2; and it has no NaN or infinity."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a number")
    return int(number) if number.is_integer() else number


def _fault(value: Any, shape: Any) -> str | None:
    """The first place where `value` does not have the shape, and what is wrong there."""
    if isinstance(shape, tuple):
        faults = [_fault(value, alternative) for alternative in shape]
        return faults[0] if all(faults) else None
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, kind):
        return f" is {value!r:.40}, where {kind.__name__} is expected"
    if isinstance(shape, list):
        for index, item in enumerate(value):
            if fault := _fault(item, shape[0]):
                return f"[{index}]{fault}"
    elif isinstance(shape, dict):
        for name, inner in shape.items():
            key = name.removesuffix("?")
            if (
                fault := _fault(value[key], inner)
                if key in value
                else " is missing" * (key == name)
            ):
                return f".{key}{fault}"
    return None
