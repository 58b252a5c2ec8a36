"""What a lower precision does to a language model's next token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_tensor, value_of

#: Of each call's logits, which may be large.
_ROWS = 8


def logits_among(module: GraphModule) -> int | None:
    """The position of a result that has a number for each row of the largest embedding table."""
    lookups = module.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default)
    words = max((_torch.hint(value_of(n.all_input_nodes[0]).shape[0]) for n in lookups), default=-1)
    results: Any = module.graph.output_node().args[0]
    shapes: Any = [value_of(node).shape if is_tensor(node) else () for node in results]
    found = (i for i, s in enumerate(shapes) if s[1:] and _torch.expression(s[-1]) == words)
    return next(found, None)


def last_rows(logits: torch.Tensor) -> torch.Tensor:
    return logits.flatten(0, -2)[-_ROWS:].clone()


def next_token(pairs: Sequence[Sequence[torch.Tensor]]) -> dict[str, float]:
    """From an engine's logits and PyTorch's, with a row for each token: means over those."""
    got, want = (torch.cat(side).float().log_softmax(1) for side in zip(*pairs, strict=True))
    divergence = (want.exp() * (want - got)).nan_to_num(0).sum(1).mean().clamp(min=0)
    same = (got.argmax(1) == want.argmax(1)).float().mean()
    return {"next_token_kl": float(divergence), "next_token_agreement": float(same)}
