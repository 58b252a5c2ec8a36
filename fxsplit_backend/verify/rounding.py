"""Runs a graph on the host as an engine that rounds differently might, to see what could change.

Rounding has two effects. It is amplified smoothly, as in a deep or ill-conditioned model. And it
tips decisions, such as an `argmax` between near equals, after which results differ by any amount.
"""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_tensor, is_weight, op_name, tensors_of, value_of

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
    """Each method gives the graph's results, or None if the perturbation made the graph raise."""

    def __init__(self, module: GraphModule, args: Sequence[Any]) -> None:
        self._module, self._args = module, args
        rounded: set[Node] = set()
        self._deciders: set[Node] = set()
        #: Those that depend on a rounded value. On exact inputs, a tie has one right answer.
        self.decisions: set[Node] = set()
        for node in module.graph.nodes:
            floats = list(filter(_is_float, node.all_input_nodes))
            if floats and _decides(node):
                self._deciders.add(node)
                if not rounded.isdisjoint(floats):
                    self.decisions.add(node)
            if _rounds(node) or not rounded.isdisjoint(node.all_input_nodes):
                rounded.add(node)
        self._rounded = rounded
        self._decided: dict[Node, Any] = {}

    def smooth(self, pattern: int) -> Any:
        """Each rounded value is off by a few units in its last place, and no decision changes."""
        if self._deciders and not self._decided:
            self._run(self._note_decision)
        return self._run(lambda run, node: self._smooth_step(run, node, pattern))

    def tipped(self, pattern: int, push: float) -> Any:
        """What each decision looks at is off by up to `push`, relative to its scale."""

        def step(run: Interpreter, node: Node) -> Any:
            if node not in self.decisions:
                return Interpreter.run_node(run, node)
            exact = {n: run.env[n] for n in node.all_input_nodes if n in self._rounded}
            for number, (source, value) in enumerate(exact.items()):
                if _is_float(source):
                    run.env[source] = _pushed(value, pattern + 100 * number, push)
            result = Interpreter.run_node(run, node)
            run.env.update(exact)
            return result

        return self._run(step)

    def _note_decision(self, run: Interpreter, node: Node) -> Any:
        result = Interpreter.run_node(run, node)
        if node in self._deciders:
            self._decided[node] = result
        return result

    def _smooth_step(self, run: Interpreter, node: Node, pattern: int) -> Any:
        result = Interpreter.run_node(run, node)
        if node in self._deciders:
            decided = self._decided[node]
            if not isinstance(decided, tuple | list):
                return decided
            pairs = zip(result, decided, strict=True)
            return [new if _can_be_perturbed(new) else old for new, old in pairs]
        if _rounds(node) or (node.op == "placeholder" and not is_weight(node)):
            phase = zlib.crc32(node.name.encode(), pattern)
            return _torch.tree_map_only(torch.Tensor, lambda t: _misrounded(t, phase), result)
        return result

    def _run(self, step: Any) -> Any:
        class Stepper(Interpreter):
            def run_node(self, node: Node) -> Any:
                return step(self, node)

        try:
            return Stepper(self._module).run(*self._args)
        except (RuntimeError, IndexError):  # Such as an index that moved out of range.
            return None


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


def _misrounded(tensor: torch.Tensor, phase: int) -> torch.Tensor:
    if not _can_be_perturbed(tensor) or 0 in tensor.stride():
        return tensor
    wide = tensor.double()
    step = torch.finfo(tensor.dtype).eps * (4 if tensor.element_size() >= 4 else 1)
    return _replace(tensor, wide, wide * (1 + step * _noise(wide, phase)))


def _pushed(tensor: torch.Tensor, phase: int, push: float) -> torch.Tensor:
    if not _can_be_perturbed(tensor):
        return tensor
    wide = tensor.double()
    # Masks hold huge values, which say nothing about the scale of the others.
    scale = wide.abs().nan_to_num(0, 0, 0).flatten().median() if wide.numel() else 0
    return _replace(tensor, wide, wide + push * (wide.abs() + scale) * _noise(wide, phase))


def _replace(tensor: torch.Tensor, wide: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    """Whole numbers stay: they are masks, counts and positions, which no engine rounds."""
    return torch.empty_like(tensor).copy_(torch.where(wide == wide.round(), wide, moved))


def _noise(like: torch.Tensor, phase: int) -> torch.Tensor:
    """Values spread over [-1, 1), from a generator of its own: torch's is left alone."""
    generator = torch.Generator().manual_seed(phase)
    noise = torch.rand(like.shape, generator=generator, device="cpu") * 2 - 1
    return noise.to(like.device)
