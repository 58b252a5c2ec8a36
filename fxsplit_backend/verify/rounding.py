"""Runs a graph on the host as an engine that rounds differently might, to see what could change.

Rounding has two effects. It is amplified smoothly, as in a deep or ill-conditioned model. And it
tips decisions, such as an `argmax` between near equals, after which results differ by any amount.
"""

import re
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_tensor, is_weight, op_name, tensors_of, value_of
from fxsplit_backend.verify.side_by_side import Values, Variation

_ROUNDS = re.compile(
    r"mm\.|dot|mv\.|conv|attention|norm|softmax|sum|mean|var|std|prod|exp\.|expm1|log(?!ical)|tan"
    r"|sigm|[^r]elu|\.elu|silu|mish|softplus|erf|sin|cos|pow|sqrt|reciprocal|div|mul|add|sub|lerp"
    r"|avg_pool|upsample|grid_sampler|dist|fft|linalg|rnn"
)
#: Decisions whose results are floats. Any operator that makes integers of floats is one too.
_STEPS = re.compile(
    r"\.(floor|ceil|round|trunc|frac|sign|sgn|remainder|fmod|heaviside|threshold|hardshrink"
    r"|fake_quantize|div\.\w+_mode|(hardtanh|leaky_relu)_backward)"
)


class RoundingProbe:
    """Finds the nodes of a graph that round, and those that make a decision from floats."""

    def __init__(self, module: GraphModule) -> None:
        self.rounded: set[Node] = set()
        self.deciders: set[Node] = set()
        #: The deciders that depend on a rounded value. On exact inputs, a tie has one right answer.
        self.decisions: set[Node] = set()
        for node in module.graph.nodes:
            floats = list(filter(_is_float, node.all_input_nodes))
            if floats and _decides(node):
                self.deciders.add(node)
                if not self.rounded.isdisjoint(floats):
                    self.decisions.add(node)
            if _rounds(node) or not self.rounded.isdisjoint(node.all_input_nodes):
                self.rounded.add(node)


@dataclass(eq=False)
class Smooth(Variation):
    """Each rounded value is off by a few units in its last place, and no decision changes."""

    probe: RoundingProbe
    pattern: int

    def result(self, node: Node, value: Any, exact: Any) -> Any:
        if node in self.probe.deciders:
            if not isinstance(exact, tuple | list):
                return exact
            pairs = zip(value, exact, strict=True)
            return [new if _can_be_perturbed(new) else old for new, old in pairs]
        if _rounds(node) or (node.op == "placeholder" and not is_weight(node)):
            phase = zlib.crc32(node.name.encode(), self.pattern)
            return _torch.tree_map_only(torch.Tensor, lambda t: _misrounded(node, t, phase), value)
        return value


@dataclass(eq=False)
class Tipped(Variation):
    """What each decision looks at is off by up to `push`, relative to its scale."""

    probe: RoundingProbe
    pattern: int
    push: float

    def inputs(self, node: Node, values: Values) -> Values:
        if node not in self.probe.decisions:
            return values
        rounded = enumerate(source for source in values if source in self.probe.rounded)
        return values | {
            source: _pushed(values[source], self.pattern + 100 * number, self.push)
            for number, source in rounded
            if _is_float(source)
        }


def computed_in(operator: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype that has as many bits as torch's settings leave to an operator's result."""
    dtype = dtype.to_real() if dtype.is_complex else dtype
    return float32_in(operator, device) if dtype is torch.float32 else dtype


def float32_in(operator: str, device: torch.device) -> torch.dtype:
    """The same for float32. By default cuDNN rounds it to TF32, which has the bits of float16."""
    if not (kind := _MAY_BE_COARSE.search(operator)):
        return torch.float32
    backends: Any = torch.backends
    name = kind.lastgroup or "matmul"
    library = backends.cuda if name == "matmul" else backends.cudnn
    precision = getattr(library if device.type == "cuda" else backends.mkldnn, name).fp32_precision
    if precision == "tf32" and device.type in ("cuda", "xpu"):
        return torch.float16
    return torch.bfloat16 if precision == "bf16" and device.type == "cpu" else torch.float32


_MAY_BE_COARSE = re.compile(r"(?P<conv>convolution)|(?P<rnn>rnn)|mm\.|flex_attention")


def _is_float(node: Node) -> bool:
    return is_tensor(node) and bool(value_of(node).is_floating_point())


def _rounds(node: Node) -> bool:
    return node.op == "call_function" and bool(_ROUNDS.search(op_name(node)))


def _decides(node: Node) -> bool:
    name = op_name(node)
    if "attention" in name or "_like" in name or ".new_" in name:  # Their integers are no decision.
        return False
    whole = any(not (t.is_floating_point() or t.is_complex()) for t in tensors_of(node))
    return whole or bool(_STEPS.search(name))


def _can_be_perturbed(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    return value.layout == torch.strided and not value.is_meta and value.element_size() > 1


def _misrounded(node: Node, tensor: torch.Tensor, phase: int) -> torch.Tensor:
    if not _can_be_perturbed(tensor) or 0 in tensor.stride():
        return tensor
    bits = torch.finfo(computed_in(op_name(node), tensor.dtype, tensor.device))
    step = bits.eps * (4 if bits.bits >= 32 else 1)
    return _moved(tensor, _noise(tensor, phase).mul_(step).mul_(tensor))


def _pushed(tensor: torch.Tensor, phase: int, push: float) -> torch.Tensor:
    if not _can_be_perturbed(tensor):
        return tensor
    size = tensor.abs()
    # Masks hold huge values, which say nothing about the scale of the others.
    size += size.nan_to_num(0, 0, 0).median() if size.numel() else 0
    return _moved(tensor, _noise(tensor, phase).mul_(push).mul_(size))


def _moved(tensor: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """Adds `steps`, except to whole numbers: masks, counts and positions are never rounded."""
    steps.masked_fill_(tensor == tensor.round(), 0)
    return torch.add(tensor, steps, out=torch.empty_like(tensor))


def _noise(like: torch.Tensor, phase: int) -> torch.Tensor:
    """Values spread over [-1, 1), from a generator of its own: torch's is left alone."""
    noise = like.new_empty(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
    return noise.uniform_(-1, 1, generator=torch.Generator(like.device).manual_seed(phase))
