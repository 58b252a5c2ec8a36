"""Runs the samples of one case through the planner and the runtime, and compares with eager."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxsplit_backend import FxsplitError, Region, Target, _torch
from fxsplit_backend._torch.samples import Sample, other_shapes, through_aot
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.graph.values import WEIGHT, is_call, is_view, tensors_of, value_of
from fxsplit_backend.ir.verified_ops import entry_of
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.testing.sweep.cases import Case, Mode, samples_of
from fxsplit_backend.testing.sweep.variations import INFINITIES, grown, like, other_values
from fxsplit_backend.verify.side_by_side import is_empty

#: A case is given up after this many samples with results, if no target took any part of them.
_PATIENCE = 2
#: PyTorch's own kernel loses a NaN in some positions, so it is no reference for them.
_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
#: Whether a weight that is not finite meets the zeros of the padding differs from kernel to kernel.
_CONVOLUTION = torch.ops.aten.convolution.default


@dataclass
class Outcome:
    """Of one case on one target. `whole` counts the samples that ran on the engine alone.

    `operators` has the `entry_of` each node that the engine computed in a sample.
    """

    samples: int = 0
    whole: int = 0
    operators: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def run_case(
    case: Case, targets: Sequence[Target], count: int, seed: int = 0, tolerance: float = 1e-4
) -> list[Outcome]:
    """`count` bounds the number of samples. Those that torch cannot trace are left out."""
    outcomes = [Outcome() for _ in targets]
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        tried = 0
        for sample, mode in samples_of(case, count, seed):
            if tried == _PATIENCE and not any(o.operators or o.faults for o in outcomes):
                break
            trial = _Trial(sample, mode, tolerance)
            tried += trial.first is None or any(t.numel() for t in trial.first.want or ())
            for target, outcome in zip(targets, outcomes, strict=True) if trial.first else ():
                trial.run(target, outcome)
    return outcomes


@dataclass
class _Call:
    """`want` is None if eager raises."""

    label: str
    tensors: Sequence[Tensor]
    want: list[Tensor] | None


class _Trial:
    """A sample, traced once for all targets. `first` is None if torch cannot trace it rightly."""

    def __init__(self, sample: Sample, mode: Mode, tolerance: float) -> None:
        self._sample, self._mode, self._tolerance = sample, mode, tolerance
        self._weights = {"symbolic": 0, "gradient": 0}.get(mode, sample.weights)
        if mode == "frozen":
            self._weights = sample.weights or max(len(sample.tensors) - 1, 0)
        self._graphs: dict[GraphModule, Any] = {}
        self._runners: dict[GraphModule, Callable[[list[Any]], Any]] = {}
        self._compiled = through_aot(sample.function, self._capture, symbolic=mode == "symbolic")
        self.first = self._prepare("its own values", sample.tensors)
        if self.first and not (self.first.want and self._graphs):
            self.first = None

    def _capture(self, module: GraphModule, kind: str) -> Any:
        _copy_returned_views(module)
        inputs = module.graph.find_nodes(op="placeholder")
        for node in inputs[len(inputs) - self._weights :]:
            node.meta[WEIGHT] = True
        self._graphs[module] = kind

        def run(args: list[Any]) -> Any:
            return self._runners[module](args) if self._runners else module(*args)

        return _torch.boxed(run)

    def _call(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Weights keep their identity, which spares compiling them again."""
        inputs = len(tensors) - self._weights
        tensors = [*(like(t, t) for t in tensors[:inputs]), *tensors[inputs:]]
        torch.default_generator.manual_seed(0)
        if self._mode != "gradient":
            return list(function(*tensors))
        with torch.enable_grad():
            tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
            results = function(*tensors)
            torch.autograd.backward([r.sin().sum() for r in results if r.requires_grad])
        return [*(r.detach() for r in results), *(t.grad for t in tensors if t.grad is not None)]

    def _prepare(self, label: str, tensors: Sequence[Tensor]) -> _Call | None:
        """None if the traced graphs differ from eager on the host too, which no target can help."""
        self._runners = {}
        results: list[list[Tensor] | None] = []
        for function in (self._sample.function, self._compiled):
            try:
                results.append(self._call(function, tensors))
            except Exception:  # A sample may reject its input, or tracing, in any way it likes.
                results.append(None)
        want, on_host = results
        return None if self._difference(on_host, want, label) else _Call(label, tensors, want)

    @functools.cached_property
    def _later(self) -> list[_Call]:
        calls = (self._prepare(label, tensors) for label, tensors in self._variations())
        return [call for call in calls if call is not None]

    def _variations(self) -> Iterator[tuple[str, Sequence[Tensor]]]:
        tensors = self._sample.tensors
        if self._mode == "symbolic":
            inputs = next(iter(self._graphs)).graph.find_nodes(op="placeholder")
            shapes = other_shapes([t for node in inputs for t in tensors_of(node)])
            if shapes and len(shapes) == len(tensors) and all(t.is_contiguous() for t in tensors):
                larger = list(map(grown, tensors, shapes))
                yield f"the shapes {shapes}", larger
        if self._mode != "gradient":
            used = {node.target for module in self._graphs for node in module.graph.nodes}
            kept = len(tensors) - 1 if _CONVOLUTION in used else self._weights
            yield from other_values(tensors, kept, finite=_ATTENTION in used)

    def run(self, target: Target, outcome: Outcome) -> None:
        assert self.first is not None
        outcome.samples += 1
        watched = _Watched(target)
        options = parse_options({"targets": [watched], "verify": False, "on_error": "raise"})
        runners: dict[GraphModule, Callable[[list[Any]], Any]] = {
            module: CompiledGraph(CapturedGraph(module, kind, options, None), [watched])
            for module, kind in self._graphs.items()
        }
        fault = self._fault(self.first, runners)
        operators, whole = set(watched.served), watched.served and not watched.missed
        for call in self._later if operators and not fault else ():
            fault = fault or self._fault(call, runners)
        if fault:
            outcome.faults.append(f"{self._sample.description}, {self._mode}, {fault}")
        else:
            outcome.whole += bool(whole)
            outcome.operators = sorted(operators.union(outcome.operators))

    def _fault(self, call: _Call, runners: dict[GraphModule, Any]) -> str | None:
        self._runners = runners
        try:
            got = self._call(self._compiled, call.tensors)
            difference = self._difference(got, call.want, call.label)
        except Exception as error:
            raises_too = call.want is None and not isinstance(error, FxsplitError)
            difference = None if raises_too else f"{type(error).__name__}: {error}"
        return difference and f"with {call.label}: {' '.join(difference.split())}"

    def _difference(
        self, got: list[Tensor] | None, want: list[Tensor] | None, label: str
    ) -> str | None:
        if got is None or want is None:
            return None if got is want else "only one of it and eager raises"
        if any(map(_returns_empty, self._graphs)):
            got, want = ([torch.zeros_like(t) for t in side] for side in (got, want))
        if len(got) != len(want):
            return f"{len(got)} results for eager's {len(want)}"
        for mine, eager in zip(got, want, strict=True):
            if label == INFINITIES and eager.is_floating_point() and mine.shape == eager.shape:
                # Whether two infinities meet and make a NaN depends on the order of a sum.
                either = (mine.isnan() & eager.isinf()) | (mine.isinf() & eager.isnan())
                mine = torch.where(either, eager, mine)
            allowed = self._tolerance if eager.is_floating_point() or eager.is_complex() else 0
            try:
                torch.testing.assert_close(mine, eager, rtol=allowed, atol=allowed, equal_nan=True)
            except (AssertionError, TypeError) as error:
                return str(error)
        return None


def _returns_empty(module: GraphModule) -> bool:
    return any(map(is_empty, module.graph.output_node().all_input_nodes))


def _copy_returned_views(module: GraphModule) -> None:
    """PyTorch makes the views at the end of a piece. With a copy behind them, the engine has to."""
    graph, output = module.graph, module.graph.output_node()
    for node in output.all_input_nodes:
        if is_call(node) and is_view(node) and value_of(node).layout == torch.strided:
            with graph.inserting_before(output):
                copy = graph.call_function(torch.ops.aten.clone.default, (node,))
            copy.meta = {**node.meta, "val": value_of(node).clone()}
            output.replace_input_with(node, copy)
    module.recompile()


def _computes_something(node: Node) -> bool:
    """A result with no elements shows nothing about an operator."""
    results = tensors_of(node)
    return not results or any(0 not in map(_torch.hint, tensor.shape) for tensor in results)


class _Watched(Target):
    """`missed` tells whether the target refused a tensor's node, or declined a call."""

    def __init__(self, target: Target) -> None:
        self._target, self.name, self.freezes_weights = target, target.name, target.freezes_weights
        self.served: set[str] = set()
        self.missed = False

    def refusal(self, node: Node) -> str | None:
        reason = self._target.refusal(node)
        self.missed |= reason is not None and bool(tensors_of(node))
        return reason

    def lower(self, region: Region) -> Callable[..., Any]:
        at_work = filter(_computes_something, region.module.graph.nodes)
        operators = set(filter(None, map(entry_of, at_work)))
        engine = self._target.lower(region)

        def run(*args: Any) -> Any:
            missed, self.missed = self.missed, True
            results = engine(*args)
            self.missed = missed
            self.served |= operators
            return results

        return run
