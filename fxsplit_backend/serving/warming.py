"""`warm_up`: a block whose calls are typical, and after which nothing is left to build."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxsplit_backend._torch.tracing import without_autocast, without_modes
from fxsplit_backend.precision.samples import Samples
from fxsplit_backend.progress import waiting
from fxsplit_backend.runtime.core import Call
from fxsplit_backend.runtime.events import Listener, Span, listening_to_all_graphs, working
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.piece import AccPiece
from fxsplit_backend.runtime.steps import Runner, Step
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.serving import children
from fxsplit_backend.storage.kept import keep
from fxsplit_backend.targets.build import Example
from fxsplit_backend.targets.threads import within_quota
from fxsplit_backend.tuning.hot_shapes import HotShapes, Sizes
from fxsplit_backend.tuning.timer import MOST_CALLS
from fxsplit_backend.verify.schedule import fingerprint
from fxsplit_backend.weights.binding import WeightBinding

_under_way: list["_WarmUp"] = []


def is_warming_up() -> bool:
    return bool(_under_way)


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """The calls in the block, from any thread, may compile whatever `on_miss` says.

    On leaving it, all that they need is built, checked and tuned.
    """
    calls = _WarmUp()
    _under_way.append(calls)
    try:
        with WORKER.waiting():
            with listening_to_all_graphs(calls):
                yield
            with without_autocast(), working("checks"):
                within_quota(calls.finish)()
    finally:
        _under_way.remove(calls)
        calls.drop_samples()


class _PieceCalls:
    """Keeps a piece's last call, that of each hot shape, and samples to quantize by."""

    def __init__(self, graph: CompiledGraph, piece: AccPiece) -> None:
        self._graph, self._piece, self._shapes = graph, piece, HotShapes()
        self.last: Sequence[Any] = ()
        self._hot: dict[Sizes, Sequence[Any]] = {}
        #: The last call with padding, and the last without.
        self._by_padding: dict[bool, Sequence[Any]] = {}

    @without_modes()
    def add(self, args: Sequence[Any]) -> None:
        (call, _held), core = self._piece.call_of(args), self._piece.core
        self._shapes.count(call.sizes)
        self.last, kept = args, {**self._hot, call.sizes: args}
        self._hot = {sizes: kept[sizes] for sizes in self._shapes.in_a_warm_up() if sizes in kept}
        self._by_padding[self._piece.builder.table_for(call).is_padded(call)] = args
        if quantizer := self._piece.builder.quantizer:
            samples = quantizer.samples.setdefault(call.binding, Samples())
            if (values := fingerprint(core.module, call.inputs)) is not None:
                samples.add(Example(core.module, call.inputs, call.binding.frozen), values)

    def take_samples(self) -> dict[WeightBinding, Samples]:
        if (quantizer := self._piece.builder.quantizer) is None:
            return {}
        samples, quantizer.samples = quantizer.samples, {}
        return samples

    @without_modes()
    def quantize(self) -> None:
        sizes, builder = self._piece.core.sizes, self._piece.builder
        for binding, samples in self.take_samples().items():
            if (_storages := binding.hold()) is not None and not binding.stale:
                calls = [Call(call.args, binding, sizes.of(call.args)) for call in samples.calls()]
                if calls:
                    builder.calibrate(calls)
        call, _held = self._piece.call_of(self.last)
        if (general := builder.table_for(call).general) and general.is_provisional:
            builder.provide(builder.table_for(call), call)  # It may have to warn of an obstacle.

    def serve_padding(self) -> None:
        for args in self._by_padding.values():
            (call, _held), builder = self._piece.call_of(args), self._piece.builder
            builder.padding.try_now(builder.table_for(call), call)

    def check_ahead(self) -> None:
        call, _held = self._piece.call_of(self.last)
        self._piece.builder.check_ahead(call, batches=True)

    def fix_shapes(self) -> None:
        """Has an engine built for each hot shape, and repeats its call until that is timed."""
        for args in self._hot.values():
            (call, _held), builder = self._piece.call_of(args), self._piece.builder
            builder.fixed_shapes.try_now(table := builder.table_for(call), call)
            for _ in range(MOST_CALLS):  # A call that is checked or declined is not timed.
                if not any(v.timing and v.engine.spec.sizes == call.sizes for v in table.variants):
                    break
                self._piece.run(args)

    def race_engines(self) -> None:
        """On its most frequent call. A winner gets all that the loser had been given."""
        winner = self._graph.race_engines(self._piece, next(iter(self._hot.values()), self.last))
        if winner is not self._piece:
            self._piece = winner
            self.serve_padding()
            self.check_ahead()
            self.fix_shapes()


class _WarmUp(Listener):
    """Keeps calls of each inference graph, and of its pieces."""

    def __init__(self) -> None:
        self._graphs: dict[CompiledGraph, Sequence[Any]] = {}
        self._pieces: dict[Runner, _PieceCalls] = {}

    def call_arrives(self, graph: CompiledGraph, args: Sequence[Any]) -> None:
        if graph.captured.kind == "inference":
            self._graphs[graph] = list(args)
            for piece in graph.acc_pieces():
                self._pieces.setdefault(piece, _PieceCalls(graph, piece))

    def piece_runs(self, step: Step, args: Sequence[Any]) -> Span:
        if (calls := self._pieces.get(step.runner)) and not step.is_autotuned:
            calls.add(args)
        return super().piece_runs(step, args)

    @torch.no_grad()
    def finish(self) -> None:
        is_shown = all(graph.captured.options.progress for graph in self._graphs)
        with waiting("finishing the warm-up", is_shown=is_shown) as wait:
            children.join()
            self._settle(races=False)
            for wait.doing, work in (
                ("quantizing", _PieceCalls.quantize),
                ("building for calls with and without padding", _PieceCalls.serve_padding),
                ("checking other shapes", _PieceCalls.check_ahead),
                ("trying engines for fixed shapes", _PieceCalls.fix_shapes),
                ("timing the engines against each other", _PieceCalls.race_engines),
            ):
                for calls in self._pieces.values():
                    if calls.last:
                        work(calls)
            wait.doing = "timing the engines against the host"
            self._settle(races=True)
            for graph in self._graphs:
                keep(graph)

    def _settle(self, *, races: bool) -> None:
        for graph, args in self._graphs.items():
            # It may be a call that raised, and that the caller has dealt with.
            with contextlib.suppress(IndexError, RuntimeError):
                graph.settle(args, races=races)

    def drop_samples(self) -> None:
        for calls in self._pieces.values():
            calls.take_samples()
