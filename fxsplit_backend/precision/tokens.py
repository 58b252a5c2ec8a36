"""What a lower precision does to a language model's next token."""

import math
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_tensor, value_of

#: Of each call's logits, which may be large.
_ROWS = 32
DIVERGENCE = "next_token_kl"


def logits_among(module: GraphModule) -> int | None:
    """The position of a result that has a number for each row of the largest embedding table."""
    lookups = module.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default)
    words = max((_torch.hint(value_of(n.all_input_nodes[0]).shape[0]) for n in lookups), default=-1)
    results: Any = module.graph.output_node().args[0]
    shapes: Any = [value_of(node).shape if is_tensor(node) else () for node in results]
    found = (i for i, s in enumerate(shapes) if s[1:] and _torch.expression(s[-1]) == words)
    return next(found, None)


def next_token(logits: torch.Tensor, wanted: torch.Tensor) -> dict[str, float]:
    """From an engine's logits and PyTorch's, with a row for each token: means over the last."""
    got, want = (t.flatten(0, -2)[-_ROWS:].float().log_softmax(1) for t in (logits, wanted))
    divergence = (want.exp() * (want - got)).nan_to_num(0).sum(1).mean().clamp(min=0)
    same = (got.argmax(1) == want.argmax(1)).float().mean()
    return {DIVERGENCE: float(divergence), "next_token_agreement": float(same)}


def text_error(divergence: float) -> float:
    """The relative error of the next token's probabilities, weighted by them."""
    return math.sqrt(2 * divergence)
