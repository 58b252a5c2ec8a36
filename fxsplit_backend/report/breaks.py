"""Dynamo's commonest reasons for a graph break or a new graph, in plain words."""

import re
from pathlib import PurePath

from fxsplit_backend.report.nodes import Json

LIMIT = "recompile.?limit|cache_size_limit"
_RECURRENT = r"RNN, GRU|\bnn\.(RNN|LSTM|GRU)\b"
_IN_A_RECURRENT_LAYER = (
    "a recurrent layer runs in eager on packed sequences and under autocast",
    None,
)

#: What happened, and what to do about it, by a pattern in Dynamo's reason.
_MEANINGS: dict[str, tuple[str, str | None]] = {
    LIMIT: (
        "the function has all the graphs that Dynamo allows, so new kinds of call run in eager",
        "raise torch._dynamo.config.recompile_limit",
    ),
    "generic_jump|data-dependent (branch|jump)|dynamic control flow": (
        "Python branches on a tensor's value",
        "compute both sides and pick with torch.where",
    ),
    _RECURRENT: ("it calls a recurrent layer", None),
    r"Tensor\.item|tolist|capture_scalar_outputs|_local_scalar_dense": (
        "a tensor's value is read into Python",
        "keep it a tensor",
    ),
    "dynamic shape operator|capture_dynamic_output_shape_ops": (
        "a result's shape depends on the data",
        "keep the shape and use a mask",
    ),
    r"`print`|logging\.Logger": ("it prints or logs", "move that out of the compiled code"),
    r"graph_break\(\)": ("torch._dynamo.graph_break() asks for it", "delete that call"),
    r"compiler\.disable|_dynamo\.disable": (
        "it calls a function under torch.compiler.disable",
        "take the decorator off",
    ),
}


def _meaning(graph_break: Json) -> tuple[str, str | None]:
    reason = graph_break["reason"].strip()
    # Dynamo's hints, which follow, speak of other causes too.
    cause = re.sub(r"(?m)^\s*Hint:.*", "", reason)
    found = (words for key, words in _MEANINGS.items() if re.search(key, cause, re.IGNORECASE))
    meaning = next(found, (reason.partition("\n")[0], None))
    is_inside = PurePath(graph_break.get("file") or "").match("torch/nn/modules/rnn.py")
    return _IN_A_RECURRENT_LAYER if is_inside and meaning != _MEANINGS[_RECURRENT] else meaning


def in_plain_words(graph_break: Json) -> str:
    return _meaning(graph_break)[0]


def remedy(graph_break: Json) -> str | None:
    return _meaning(graph_break)[1]


def is_recurrent(graph_break: Json) -> bool:
    return _meaning(graph_break) == _MEANINGS[_RECURRENT]


def is_the_limit(graph_break: Json) -> bool:
    return _meaning(graph_break) == _MEANINGS[LIMIT]
