"""A piece at run time. An acc piece is built on its first call, and checked then and later."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend._torch.memory import version
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined, FxsplitError, Unsuited, is_out_of_memory
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import acts_on_the_world, is_weight
from fxsplit_backend.kv_cache.nodes import free_of_strides, is_a_step
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece
from fxsplit_backend.precision.halves import choose_precision
from fxsplit_backend.runtime.boundary import Boundary
from fxsplit_backend.runtime.hot_shapes import faster_engine
from fxsplit_backend.runtime.large_integers import move_large_integers
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.runtime.quantizer import Quantizer
from fxsplit_backend.runtime.table import EngineTable, Footprint, Slot, State, make_room
from fxsplit_backend.target import INTEGER_BITS, Spec
from fxsplit_backend.targets.build import Engine, Example, Fault, Results, build
from fxsplit_backend.targets.stored import StoredEngine
from fxsplit_backend.verify.check import check, differs, enough_memory, run_on_host
from fxsplit_backend.verify.measures import precision_error
from fxsplit_backend.verify.schedule import DOUBT, SHAPE, CheckSchedule, fingerprint
from fxsplit_backend.verify.side_by_side import generators_of
from fxsplit_backend.verify.verdict import judge
from fxsplit_backend.weights.binding import WeightBinding
from fxsplit_backend.weights.notes import WeightNotes
from fxsplit_backend.weights.snapshot import BYPASSED
from fxsplit_backend.weights.tables import tables_of
from fxsplit_backend.weights.watch import WeightWatch

PLANNED_FOR_HOST = "the plan puts it on the host"
_MOVED = "it has moved to the host"
_EARLIER = "Earlier results may have been wrong."
_WRITTEN = "a weight was written while the piece was being lowered or checked"
_BYPASSED = f"a frozen weight was stale, perhaps on earlier calls too: {BYPASSED}"
_UNQUANTIZABLE = "on flat inputs, NaNs or infinities its integer precision is past the tolerance"
_OUTGROWN = Declined("its engine is for a batch of one")
#: A guard keeps tripping once it has done so this often, and on one call in as many.
_TRIPS = 8
_LASTING_NOTES = ("precision", "layers", "rebuilt", "fixed shapes")

#: All that a piece tells its graph: the results; why the host computed them, or None if an engine
#: did; and any change that it needs in the plan.
Outcome = tuple[Results, str | None, Move | None]


class HostPiece:
    def __init__(self, module: GraphModule, reason: str = PLANNED_FOR_HOST) -> None:
        self.on_host, self._reason = for_the_host(module).forward, reason

    def run(self, args: Sequence[Any]) -> Outcome:
        return self.on_host(*args), self._reason, None


@dataclass(frozen=True)
class StoredSlot:
    """The general engine comes first. The piece's `notes` are as they were."""

    engines: list[StoredEngine]
    occasions: CheckSchedule | None
    notes: dict[str, Any]
    is_provisional: bool


class AccPiece:
    """`share` is its share of the `tolerance` option. `notes` has facts for the report.

    `stored` has what an earlier process built and checked, by the contents of the weights.
    """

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
        self.stored: dict[Hashable, StoredSlot] = {}
        self._target = piece.target
        self._boundary = Boundary(module, piece.target, free_of_strides(piece.nodes))
        self._core = self._boundary.core
        self.sizes = ChangingSizes(self._core.graph)
        #: An engine takes microseconds for each operator whose shapes may change, which is much of
        #: a language model's step. So that is built for one chat, until a batch comes.
        self._starts_single = bool(self.sizes.batches) and is_a_step(self._core.graph)
        self._starts_single &= piece.target.abilities.gains_from_fixed_sizes
        self._is_repeatable = not any(map(acts_on_the_world, self._core.graph.nodes))
        self._verifies = options.verify and self._is_repeatable
        self._generators = generators_of(self._core)
        placeholders = self._core.graph.find_nodes(op="placeholder")
        self._weights = [i for i, node in enumerate(placeholders) if is_weight(node)]
        freezes = options.freeze_weights and piece.target.freezes_weights
        in_place = piece.target.abilities.reads_inputs_in_place
        self._table = EngineTable()
        self.quantizer: Quantizer | None = None
        if options.precision in INTEGER_BITS:
            self.quantizer = Quantizer(self._core, self._table, options, share, self.notes, warn)
        self._watch = WeightWatch(
            self._weights if freezes else (),
            tables_of(self._core) if in_place and self.quantizer is None else (),
            WeightNotes(str(self), self.notes),
        )
        self._has_served = False
        self._moved: tuple[str, Move] | None = None
        #: Of the engine's latest call. It is not kept without `verify`.
        self.engine_seconds = math.inf
        self._calls = self._trips = 0
        #: For being slower than the host. That takes that the choice of its target was ours.
        self.may_be_given_up = (
            options.targets == "auto"
            and not (options.require_full or options.precision)
            and self._verifies
            and self._target.abilities.is_timed_on_cpu
        )

    def __str__(self) -> str:
        return f"{self.piece.name} on {self._target.name}"

    def run(self, args: Sequence[Any]) -> Outcome:
        self._calls += 1
        inputs = self._boundary.enter(args)
        binding, _held = self._watch.bind(inputs)
        if (slot := self._table.serving(binding)) is not None:
            results = self._serve(slot, binding, inputs)
        else:
            results = self._checked_call(binding, inputs)
        if not isinstance(results, (Declined, Fault)):
            return self._boundary.leave(results, inputs, args), None, None
        if results is _OUTGROWN:
            self._starts_single = False
        elif isinstance(results, Unsuited) and "rebuilt" not in self.notes:
            self.notes["rebuilt"] = f"because {results}"
        else:
            return self._fall_back(results, args)
        self.stored = {}
        self._table.clear()
        return self.run(args)

    def on_host(self, *args: Any) -> Any:
        return for_the_host(self.module).forward(*args)

    def milestones(self) -> tuple[Any, ...]:
        """The first changes when the host serves a call, and the others with a check or a build."""
        return self._trips, self.notes.get("checks"), self.notes.get("lowering_seconds")

    def example(self, args: Sequence[Any]) -> Example:
        """What an engine is built from, for a call with these arguments."""
        inputs = self._boundary.enter(args)
        frozen = {i: inputs[i].detach() for i in self._watch.bind(inputs)[0].frozen}
        return Example(self._core, inputs, frozen)

    def sizes_of(self, args: Sequence[Any]) -> tuple[int, ...]:
        return self.sizes.of(self._boundary.enter(args))

    def is_ready(self) -> bool:
        """Whether it has an engine for all the weights that it has seen, and has seen some."""
        states = {slot.state for slot in self._table.slots().values()}
        return states == {State.SERVING}

    @without_modes()
    def specialise(self, args: Sequence[Any]) -> None:
        """Try an engine for this call's shape alone."""
        inputs = self._boundary.enter(args)
        (binding, _held), sizes = self._watch.bind(inputs), self.sizes.of(inputs)
        slot = self._table.serving(binding)
        if slot is None or slot.engine is None or sizes in slot.fixed or self._generators:
            return
        if not slot.engine.spec.reduced and self._target.abilities.gains_from_fixed_sizes:
            stamps = binding.stamps(inputs)
            engine = faster_engine(
                slot.engine, self._example(binding, inputs), sizes, self.quantizer
            )
            if engine is not None and not binding.was_touched(inputs, stamps):
                slot.fixed = {**slot.fixed, sizes: engine}
                self.notes["fixed shapes"] = list(map(list, slot.fixed))

    @without_modes()
    def sample(self, args: Sequence[Any]) -> None:
        """Called before `run`, for each call of a warm-up."""
        if self.quantizer is not None:
            inputs = self._boundary.enter(args)
            binding, _held = self._watch.bind(inputs)
            self.quantizer.keep(binding, inputs)

    @without_modes()
    def prepare(self, args: Sequence[Any]) -> None:
        """Build the engine for a made-up call. The first real one checks it, or meets its fault."""
        if self.options.precision is not None and self.quantizer is None:
            return  # Half precision is chosen by a call's values.
        inputs = self._boundary.enter(args)
        binding, _held = self._watch.bind(inputs)
        slot, stamps = self._table.slot(binding), binding.stamps(inputs)
        with slot.lock():
            if slot.state is not State.UNBUILT:
                return
            engine = self._build(slot, example := self._example(binding, inputs))
            if isinstance(engine, Fault):
                return
            slot.engine, slot.state = engine, State.CHECKING
            if self._verifies and self.quantizer and self.quantizer.resume(slot, example):
                slot.occasions = CheckSchedule(self._core, routine=not self._generators)
                slot.occasions.watch_magnitudes([])
                slot.state = State.SERVING
            if binding.was_touched(inputs, stamps):
                self._table.discard(binding)

    def store(self) -> dict[Hashable, StoredSlot]:
        found, slots = {}, self._table.slots()
        notes = {key: note for key, note in self.notes.items() if key in _LASTING_NOTES}
        for binding, slot in slots.items():
            is_sound = slot.state is State.SERVING or slot.occasions is None
            held = binding.hold()
            if is_sound and slot.engine and held is not None and binding.is_in_place():
                engines = list(map(StoredEngine.of, (slot.engine, *slot.fixed.values())))
                occasions = slot.occasions and slot.occasions.carried_over()
                if binding.is_intact():
                    stored = StoredSlot(engines, occasions, notes, slot.is_provisional)
                    found[binding.contents] = stored
        return found if slots else self.stored

    def _restore(
        self, slot: Slot, stored: StoredSlot, example: Example, sizes: tuple[int, ...]
    ) -> None:
        """If that fails, the slot stays as it is, to be built."""
        general, *others = stored.engines
        is_hot = sizes in [other.spec.sizes for other in others]
        engines = [e.engine(example, is_due=e is not general or not is_hot) for e in stored.engines]
        if fault := next((engine for engine in engines if isinstance(engine, Fault)), None):
            return self.warn(f"{self} is compiled again, since its saved engine {fault}.")
        slot.engine, *fixed = (engine for engine in engines if isinstance(engine, Engine))
        slot.fixed = {engine.spec.sizes: engine for engine in fixed}
        slot.is_provisional = stored.is_provisional
        self.notes.update(stored.notes, cache="loaded")
        if stored.engines[0].contents is not None and (stored.occasions or not self._verifies):
            slot.occasions = stored.occasions if self._verifies else None
            slot.occasions = slot.occasions and slot.occasions.carried_over()
            slot.state, self._has_served = State.SERVING, True

    def _example(self, binding: WeightBinding, inputs: Sequence[Any]) -> Example:
        return Example(self._core, binding.with_own_weights(inputs), binding.frozen)

    def _outgrows(self, slot: Slot, inputs: Sequence[Any]) -> bool:
        engine = slot.engine
        return engine is not None and engine.spec.is_single and not self.sizes.is_single(inputs)

    def _serve(
        self, slot: Slot, binding: WeightBinding, inputs: Sequence[Any]
    ) -> Results | Declined | Fault:
        if self._outgrows(slot, inputs):
            return _OUTGROWN
        if slot.is_provisional and self.quantizer is not None:
            self.quantizer.quantize_by(slot, binding, inputs)
        engine, occasions = slot.engine, slot.occasions
        assert engine is not None
        if slot.fixed:
            engine = slot.fixed.get(self.sizes.of(inputs), engine)
        if occasions is None:
            return engine.run(binding.inputs(inputs))
        before = RandomState(self._generators) if self._generators else None
        # Half precision was measured against the user's own tolerance, but it may overflow.
        why = None if engine.spec.reduced else occasions.before(inputs)
        start = time.perf_counter()
        results = engine.run(binding.inputs(inputs))
        if isinstance(results, (Declined, Fault)):
            return results
        self.engine_seconds = time.perf_counter() - start
        why = why or occasions.after(results, self.engine_seconds)
        if why is None:
            return results
        if engine.spec.mix is not None:
            return self._measure(why, slot, binding, inputs, results)
        return self._check(why, slot, binding, inputs, results, before)

    @without_modes()
    def _measure(
        self, why: str, slot: Slot, binding: WeightBinding, inputs: Sequence[Any], results: Results
    ) -> Results | Declined | Fault:
        """A quantized engine that is past the tolerance makes way for a safer one."""
        assert self.quantizer is not None
        start = time.perf_counter()
        error = self.quantizer.error_of(self._example(binding, inputs), results)
        if error <= self.quantizer.tolerance:
            self._timed(why, self.quantizer.host_seconds)
            self._passed(why, slot, inputs, results, time.perf_counter() - start)
            return results
        if error == math.inf or fingerprint(self._core, inputs) is None:
            return Declined(_UNQUANTIZABLE)
        self.warn(
            f"{self} was off by {error:.2e} in {self.options.precision}, and its tolerance is "
            f"{self.quantizer.tolerance:.2e}. From this call on it has a safer mix. Earlier "
            "results may have been as far off; to avoid that, make such calls inside warm_up()."
        )
        self.stored = {}
        self._table.discard(binding)
        return self._checked_call(binding, inputs)

    @without_modes()
    def _check(
        self,
        why: str,
        slot: Slot,
        binding: WeightBinding,
        inputs: Sequence[Any],
        results: Results,
        before: RandomState | None,
    ) -> Results | Declined | Fault:
        """A difference may come of another thread's write, so it has to show again to count."""
        assert slot.engine is not None
        start, is_reduced = time.perf_counter(), slot.engine.spec.precision is not None
        example = self._example(binding, inputs)
        wrong, skipped, times = None, True, list[float]()
        with enough_memory():
            wrong = differs(example, results, before, roughly=is_reduced, times=times)
            skipped = False
        if wrong is None:
            self._timed(why, 0 if skipped else sum(times))
            self._passed(why, slot, inputs, results, time.perf_counter() - start, skipped)
            return results
        if is_reduced:
            return Declined(f"in its lower precision it {wrong}")
        slot.occasions.doubt()
        slot.fixed = {}
        with slot.lock():
            slot.state = State.CHECKING if slot.state is State.SERVING else slot.state
        now, _held = self._watch.bind(inputs)
        again = self._checked_call(now, inputs)
        if not isinstance(again, Declined | Fault) and now is binding and not binding.stale:
            self.warn(
                f"{self} was wrong on one call, and right on a second try: it {wrong}. Either "
                "another thread wrote to an input or a weight, or the engine is unreliable. "
                f"{_EARLIER}"
            )
        return again

    def _timed(self, why: str, on_host: float) -> None:
        """On a new shape both sides make kernels, and a GPU's work is not waited for."""
        if on_host and why != SHAPE and self._target.abilities.is_timed_on_cpu:
            sums: Any = Counter(self.notes.get("timed checks"))
            sums.update({"calls": 1, "engine": self.engine_seconds, "host": on_host})
            self.notes["timed checks"] = dict(sums)

    def _passed(
        self,
        why: str | None,
        slot: Slot,
        inputs: Sequence[Any],
        results: Results,
        seconds: float,
        skipped: bool = False,
    ) -> None:
        """A check that was `skipped` is not due again any sooner than one that passed."""
        why = slot.occasions.passed(why, inputs, results, seconds)
        if skipped:
            self.notes["checks skipped"] = self.notes.get("checks skipped", 0) + 1
            self.warn(f"{self} ran unchecked on a call, since there was no memory for the check.")
        else:
            counts = self.notes.get("checks", {})
            self.notes["checks"] = {**counts, why: counts.get(why, 0) + 1}

    def _checked_call(
        self, binding: WeightBinding, inputs: Sequence[Any]
    ) -> Results | Declined | Fault:
        """The first for these weights that an engine does not decline, or one under suspicion."""
        with without_modes():
            slot = self._table.slot(binding)
            with slot.lock():
                if slot.engine is None and (stored := self.stored.get(binding.contents)):
                    example = self._example(binding, inputs)
                    self._restore(slot, stored, example, self.sizes.of(inputs))
                if slot.state in (State.UNBUILT, State.CHECKING):
                    results = self._build_and_check(slot, binding, inputs)
                    if isinstance(results, Declined) or not slot.is_provisional:
                        return results
        if slot.state is State.ON_HOST:
            return Declined(_MOVED)
        return self._serve(slot, binding, inputs)  # To quantize, or another thread got there first.

    def _build_and_check(
        self, slot: Slot, binding: WeightBinding, inputs: Sequence[Any]
    ) -> Results | Declined:
        if binding.stale:  # Another thread found that while this one waited.
            return Declined(_WRITTEN)
        if self._outgrows(slot, inputs):
            return _OUTGROWN
        versions, example = self._versions(inputs), self._example(binding, inputs)
        stamps = binding.stamps(inputs)
        engine = slot.engine or self._build(slot, example)
        if binding.was_touched(inputs, stamps):
            return Declined(_WRITTEN)
        if isinstance(engine, Fault):
            return self._move_to_host(engine, example)
        slot.engine, slot.state = engine, State.CHECKING
        compare = self._verifies and engine.spec.precision is None
        before = RandomState(self._generators)
        results, skipped = None, True
        with enough_memory():
            results, skipped = check(engine, example, compare=compare), False
        if results is None:
            before.restore()
            results = check(engine, example, compare=False)
        if isinstance(results, Fault):
            if not self._is_repeatable and results.cause is not None:
                raise results.cause
            if is_out_of_memory(results.cause):
                return Declined("it ran out of memory")
            # Stale weights are no fault of the engine's.
            if self._is_repeatable:
                if self._versions(inputs) != versions or binding.was_touched(inputs, stamps):
                    return Declined(_WRITTEN)
                if binding.was_bypassed(inputs):
                    return Declined(_BYPASSED)
            return self._move_to_host(results, example)
        if isinstance(results, Declined):
            return results
        if self._verifies:
            why = None if slot.occasions is None else DOUBT
            slot.occasions = slot.occasions or CheckSchedule(
                self._core, routine=not self._generators
            )
            if compare:
                self._passed(why, slot, inputs, results, 0, skipped)
        slot.state, self._has_served = State.SERVING, True
        return results

    def _versions(self, inputs: Sequence[Any]) -> list[int]:
        return [version(inputs[i]) for i in self._weights if not inputs[i].is_inference()]

    def _build(self, slot: Slot, example: Example) -> Engine | Fault:
        start, options = time.perf_counter(), self.options
        slot.footprint = Footprint.of(example, self._target)
        spec = slot.freed or Spec(self._target, options.cache, copies=make_room(slot.footprint))
        self._starts_single &= self.sizes.is_single(example.args)
        is_plain = "rebuilt" in self.notes
        spec = dataclasses.replace(spec, plain=is_plain, is_single=self._starts_single)
        engine: Engine | Fault | None = None
        if self.quantizer is not None:
            slot.is_provisional, spec = True, dataclasses.replace(spec, precision=None, mix=None)
        elif options.precision is not None and slot.freed is None:
            choice = choose_precision(example, spec, options, self.share, precision_error)
            if isinstance(choice, Fault):
                return choice
            engine, self.notes["precision"] = choice.engine, choice.note
            if choice.warning is not None:
                self.warn(choice.warning)
        engine = engine or build(example.region(), spec)
        if isinstance(engine, Engine):
            self.notes.update(engine.notes)
            self.notes["lowering_seconds"] = round(time.perf_counter() - start, 3)
        return engine

    def _move_to_host(self, fault: Fault, example: Example) -> Declined:
        if self._is_repeatable and fault.stage != "compare":
            run_on_host(example)  # A bad input raises what eager raises.
        verdict = judge(self.piece, example, fault, self.options.repro_dir, self._verifies)
        is_late = self._has_served and fault.stage == "compare"
        finding = f"{verdict.finding} {_EARLIER}" if is_late else verdict.finding
        if self.options.on_error == "raise":
            raise FxsplitError(finding) from fault.cause
        move = Move(self.piece, verdict.refusals, warning=f"{finding} {verdict.consequence}")
        call = "a later call" if self._has_served else "its first call"
        self._moved = self._moved or (f"on {call} it {fault}", move)
        self._table.close()
        return Declined(_MOVED)

    def _fall_back(self, why: Declined | Fault, args: Sequence[Any]) -> Outcome:
        """The host serves this call. A bad input raises what eager raises."""
        if isinstance(why, Fault) and why.cause is not None and not self._is_repeatable:
            raise why.cause
        results = self.on_host(*args)
        if self._moved is not None:
            return results, *self._moved
        if isinstance(why, Fault) and self.options.on_error == "raise":
            raise FxsplitError(f"{self} {why}") from why.cause
        reason = f"the engine raised {why.detail}" if isinstance(why, Fault) else str(why)
        self.warn(
            f"{self} left a call to the host, because {reason}. The result is PyTorch's, and the "
            "engine stays on; fxsplit_backend.record() counts such calls."
        )
        self._trips += 1
        is_often = self._trips >= _TRIPS and self._trips * _TRIPS >= self._calls
        # At powers of two, since other guards than those on integers may go on tripping.
        if is_often and self._trips.bit_count() == 1 and not self.options.require_full:
            return results, reason, move_large_integers(self.piece, for_the_host(self.module), args)
        return results, reason, None
