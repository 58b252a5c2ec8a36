"""Serves a call of a piece: look a variant up, run it, and observe. Nothing here takes a lock."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.errors import Declined
from fxsplit_backend.kv_cache.nodes import free_of_strides
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece
from fxsplit_backend.runtime.boundary import Boundary
from fxsplit_backend.runtime.builder import Builder
from fxsplit_backend.runtime.checker import Inaccurate
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.runtime.table import Table, Variant
from fxsplit_backend.targets.build import Fault, Results

PLANNED_FOR_HOST = "the plan puts it on the host"

#: All that a piece tells its graph: the results; why the host computed them, or None if an engine
#: did; and any change that it needs in the plan.
Outcome = tuple[Results, str | None, Move | None]


class HostPiece:
    def __init__(self, module: GraphModule, reason: str = PLANNED_FOR_HOST) -> None:
        self.on_host, self._reason = for_the_host(module).forward, reason

    def run(self, args: Sequence[Any]) -> Outcome:
        return self.on_host(*args), self._reason, None


class AccPiece:
    """Runs a piece on a target. `share` is its share of the `tolerance` option."""

    def __init__(
        self,
        piece: Piece,
        module: GraphModule,
        options: Options,
        share: float,
        warn: Callable[[str], None],
    ) -> None:
        assert piece.target is not None
        self.module, self.share = module, share
        self._boundary = Boundary(module, piece.target, free_of_strides(piece.nodes))
        self.core = Core(piece, self._boundary.core, options, warn)
        self.builder = Builder(self.core, share)
        self.calls = self.host_calls = 0
        #: What the engine took in its latest call.
        self.engine_seconds = 0.0

    def call_of(self, args: Sequence[Any]) -> tuple[Call, object]:
        """Makes the core's call, and returns with it what keeps its weights readable."""
        inputs = self._boundary.enter(args)
        binding, held = self.core.watch.bind(inputs)
        return Call(inputs, binding, self.core.sizes.of(inputs)), held

    def run(self, args: Sequence[Any]) -> Outcome:
        (call, _held), builder = self.call_of(args), self.builder
        self.calls += 1
        while True:
            table = builder.table_for(call)
            found: Variant | Declined | None = table.find(call)
            if not isinstance(found, Variant) or found.is_provisional:
                found = builder.provide(table, call)
            if isinstance(found, Declined):
                return self._fall_back(found, call, args)
            results = self._serve(table, found, call)
            if not isinstance(results, (Declined, Fault)):
                return self._boundary.leave(results, call.inputs, args), None, None
            why = builder.respond(results, table, found, call)
            if isinstance(results, Inaccurate) and why is not None:  # The check has PyTorch's.
                return self._boundary.leave(results.on_host, call.inputs, args), str(why), None
            if why is not None:
                return self._fall_back(why, call, args)

    def _serve(self, table: Table, variant: Variant, call: Call) -> Results | Declined | Fault:
        if not variant.has_passed:
            self.core.interrupted += 1
            first = self.builder.checker.check_first(variant, call)
            self.engine_seconds = self.builder.checker.engine_seconds
            if table.padding is not None and variant.has_passed:
                self.builder.padding.observe(table, variant, call)
            return first
        checks, generators = variant.checks, self.core.generators
        before = RandomState(generators) if checks and generators else None
        why = checks.before(call.inputs) if checks else None
        start = time.perf_counter()
        results = variant.engine.run(call.binding.inputs(call.inputs))
        if isinstance(results, (Declined, Fault)):
            return results
        self.engine_seconds = seconds = time.perf_counter() - start
        if checks and (why := checks.after(why, results, seconds)):
            self.core.interrupted += 1
            return self.builder.checker.check_later(why, variant, call, results, seconds, before)
        if table.padding is not None and self.builder.padding.observe(table, variant, call):
            return results
        if call.sizes:
            self.builder.fixed_shapes.observe(table, variant, call, seconds)
        return results

    def on_host(self, call: Call, args: Sequence[Any]) -> Results:
        """PyTorch's results. It reads the frozen weights by pointer, so that their marks stay."""
        self.host_calls += 1
        return self._boundary.leave(self.core.example(call).on_host(), call.inputs, args)

    def _fall_back(self, why: Declined | Fault, call: Call, args: Sequence[Any]) -> Outcome:
        """The host serves this call, so a bad input raises what eager raises."""
        results = self.on_host(call, args)
        return results, *self.builder.failures.explain(why, call, self.calls)
