"""What a lower precision does to a language model's next token."""

import math
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_tensor, value_of
from fxsplit_backend.ir.quantization.survey import DIVERGENCE_PER_NOISE
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Results
from fxsplit_backend.verify.measures import precision_error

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
    """A mean KL divergence on the scale of a tolerance."""
    return math.sqrt(divergence / DIVERGENCE_PER_NOISE)


def judged_as_text(module: GraphModule, precision: str | None) -> int | None:
    """The position of the logits, in int4, which is for language models."""
    return logits_among(module) if precision == "int4" else None


def error_of(module: GraphModule, spec: Spec, got: Results, want: Results) -> float:
    """Of one call."""
    text = judged_as_text(module, spec.precision)
    pairs = enumerate(zip(got, want, strict=True))
    errors = (precision_error(*pair, as_text=i == text) for i, pair in pairs)
    return max(errors, default=0)
