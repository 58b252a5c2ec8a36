"""A piece at run time. An acc piece is built and checked on its first call, or falls back."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend._torch.memory import version
from fxsplit_backend._torch.state import without_modes
from fxsplit_backend.engines.build import Engine, Example, Fault, Results, build
from fxsplit_backend.engines.precision import choose_precision
from fxsplit_backend.engines.table import EngineTable, Footprint, Slot, State, make_room
from fxsplit_backend.errors import Declined, FxsplitError
from fxsplit_backend.graph.values import acts_on_the_world, is_weight
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece
from fxsplit_backend.runtime.boundary import Boundary
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.extras import Lowered
from fxsplit_backend.verify.check import check, run_on_host
from fxsplit_backend.verify.measures import precision_error
from fxsplit_backend.verify.verdict import judge
from fxsplit_backend.weights.binding import WeightBinding
from fxsplit_backend.weights.snapshot import Snapshots
from fxsplit_backend.weights.watch import WeightWatch

PLANNED_FOR_HOST = "the plan puts it on the host"
_MOVED = "it has moved to the host"

#: All that a piece tells its graph: the results; why the host computed them, or None if an engine
#: did; and any change that it needs in the plan.
Outcome = tuple[Results, str | None, Move | None]


class HostPiece:
    def __init__(self, module: GraphModule, reason: str = PLANNED_FOR_HOST) -> None:
        self._forward, self._reason = module.forward, reason

    def run(self, args: Sequence[Any]) -> Outcome:
        return self._forward(*args), self._reason, None


class AccPiece:
    """`share` is its share of the `tolerance` option. `notes` has facts for the report."""

    def __init__(
        self,
        piece: Piece,
        module: GraphModule,
        options: Options,
        share: float,
        warn: Callable[[str], None],
    ) -> None:
        assert piece.target is not None
        self.piece, self.module, self.options, self.share = piece, module, options, share
        self.warn = warn
        self.notes: dict[str, Any] = {}
        self._target = piece.target
        self._boundary = Boundary(module, piece.target)
        self._core = self._boundary.core
        self._is_repeatable = not any(map(acts_on_the_world, self._core.graph.nodes))
        placeholders = self._core.graph.find_nodes(op="placeholder")
        self._weights = [i for i, node in enumerate(placeholders) if is_weight(node)]
        freezes = options.freeze_weights and piece.target.freezes_weights
        self._watch = WeightWatch(self._weights if freezes else ())
        self._table = EngineTable()
        self._on_host: tuple[str, Move] | None = None

    def __str__(self) -> str:
        return f"{self.piece.name} on {self._target.name}"

    def run(self, args: Sequence[Any]) -> Outcome:
        inputs = self._boundary.enter(args)
        binding = self._watch.find(inputs)
        if binding is not None and (engine := self._table.serving(binding)) is not None:
            results = engine.run(binding.inputs(inputs))
        else:
            results = self._first_call(binding, inputs)
        if isinstance(results, (Declined, Fault)):
            return self._fall_back(results, args)
        return self._boundary.leave(results, inputs, args), None, None

    def example(self, args: Sequence[Any]) -> Example:
        """What an engine is built from, for a call with these arguments."""
        inputs = self._boundary.enter(args)
        return self._example(self._watch.add(inputs, Snapshots(), str(self)), inputs)

    def _example(self, binding: WeightBinding, inputs: Sequence[Any]) -> Example:
        return Example(self._core, binding.with_own_weights(inputs), binding.frozen)

    def _first_call(
        self, binding: WeightBinding | None, inputs: Sequence[Any]
    ) -> Results | Declined | Fault:
        """For these weights, or the first that an engine does not decline."""
        snapshots = Snapshots()  # Kept until the engine is built.
        with without_modes():
            binding = binding or self._watch.add(inputs, snapshots, str(self))
            slot = self._table.slot(binding)
            with slot.lock():
                if slot.state in (State.UNBUILT, State.CHECKING):
                    return self._build_and_check(slot, binding, inputs)
        if slot.engine and slot.state is State.SERVING:  # Another thread got there first.
            return slot.engine.run(binding.inputs(inputs))
        return Declined(_MOVED)

    def _build_and_check(
        self, slot: Slot, binding: WeightBinding, inputs: Sequence[Any]
    ) -> Results | Declined:
        versions, example = self._versions(inputs), self._example(binding, inputs)
        engine = slot.engine or self._build(slot, example)
        if isinstance(engine, Fault):
            return self._move_to_host(engine, example)
        slot.engine, slot.state = engine, State.CHECKING
        # A lower precision has been measured already, against the user's own tolerance.
        compare = self.options.verify and self._is_repeatable and engine.spec.precision is None
        results = check(engine, example, compare=compare)
        if isinstance(results, Fault):
            if not self._is_repeatable and results.cause is not None:
                raise results.cause
            if self._is_repeatable and self._versions(inputs) != versions:
                return Declined("a weight was written while the piece was being checked")
            return self._move_to_host(results, example)
        if not isinstance(results, Declined):
            slot.state = State.SERVING
        return results

    def _versions(self, inputs: Sequence[Any]) -> list[int]:
        return [version(inputs[i]) for i in self._weights if not inputs[i].is_inference()]

    def _build(self, slot: Slot, example: Example) -> Engine | Fault:
        start, options = time.perf_counter(), self.options
        slot.footprint = Footprint.of(example, self._target)
        spec = slot.freed or Spec(self._target, options.cache, copies=make_room(slot.footprint))
        engine: Engine | Fault | None = None
        if options.precision is not None and slot.freed is None:
            choice = choose_precision(example, spec, options, self.share, precision_error)
            if isinstance(choice, Fault):
                return choice
            engine, self.notes["precision"] = choice.engine, choice.note
            if choice.warning is not None:
                self.warn(choice.warning)
        engine = engine or build(example.region(), spec)
        if isinstance(engine, Engine):
            self.notes.update(engine.function.notes if isinstance(engine.function, Lowered) else {})
            self.notes["lowering_seconds"] = round(time.perf_counter() - start, 3)
        return engine

    def _move_to_host(self, fault: Fault, example: Example) -> Declined:
        if self._is_repeatable and fault.stage != "compare":
            run_on_host(example)  # A bad input raises what eager raises.
        search = self.options.verify and self._is_repeatable
        verdict = judge(self.piece, example, fault, self.options.repro_dir, search)
        if self.options.on_error == "raise":
            raise FxsplitError(verdict.finding) from fault.cause
        move = Move(
            self.piece, verdict.refusals, warning=f"{verdict.finding} {verdict.consequence}"
        )
        self._on_host = self._on_host or (f"on its first call it {fault}", move)
        self._table.close()
        return Declined(_MOVED)

    def _fall_back(self, why: Declined | Fault, args: Sequence[Any]) -> Outcome:
        """The host serves this call. A bad input raises what eager raises."""
        if isinstance(why, Fault) and why.cause is not None and not self._is_repeatable:
            raise why.cause
        results = self.module.forward(*args)
        if self._on_host is not None:
            return results, *self._on_host
        if isinstance(why, Fault) and self.options.on_error == "raise":
            raise FxsplitError(f"{self} {why}") from why.cause
        reason = f"the engine raised {why.detail}" if isinstance(why, Fault) else str(why)
        self.warn(
            f"{self} left a call to the host, because {reason}. The result is PyTorch's, and the "
            "engine stays on; fxsplit_backend.record() counts such calls."
        )
        return results, reason, None
