"""Changes a piece's tables: it builds what is proposed, checks it, times it and installs it."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Hashable, Sequence

import torch

from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined, FxsplitError, Unsuited
from fxsplit_backend.kv_cache.nodes import is_a_step
from fxsplit_backend.precision.halves import Choice
from fxsplit_backend.precision.quantizer import Quantizer
from fxsplit_backend.runtime.checker import WRITTEN, Checker, Inaccurate
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.failures import EARLIER, Failures, Pending
from fxsplit_backend.runtime.jobs import Jobs, Order
from fxsplit_backend.runtime.stored import StoredTable
from fxsplit_backend.runtime.table import Table, Variant
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Fault, build
from fxsplit_backend.tuning.timer import Tally, Turns
from fxsplit_backend.verify.schedule import fingerprint
from fxsplit_backend.weights.binding import WeightBinding

_PENDING = Pending("its engine is being built")
#: At most so many engines for one shape each stand beside the general one.
_MOST_FIXED = 2
#: Outside a warm-up, a hot shape gets no engine that would copy more bytes of weights than this.
_MOST_COPIED = 256 << 20


class Builder:
    """Belongs to one piece, which has `share` of the tolerance.

    `stored` has the tables of an earlier process, by the contents of their weights.
    """

    def __init__(self, core: Core, share: float) -> None:
        self._core, self._jobs = core, Jobs(core)
        self.checker = Checker(core, core.options.tolerance * share)
        self.failures = Failures(core)
        self.quantizer = Quantizer(core.options, share) if core.options.precision else None
        self.stored: dict[Hashable, StoredTable] = {}
        #: Whether a call may wait for the first engine of its weights.
        self.may_wait = core.options.on_miss == "compile"
        self._tables = weakref.WeakKeyDictionary[WeightBinding, Table]()
        # An engine takes microseconds for each operator whose shapes may change, which is much of
        # a language model's step. So that is built for one chat, until a batch comes.
        is_single = core.abilities.gains_from_fixed_sizes and is_a_step(core.module.graph)
        is_single &= bool(core.sizes.batches)
        #: Of the next general engine.
        self._spec = Spec(core.target, core.options.cache, is_single=is_single)

    def tables(self) -> dict[WeightBinding, Table]:
        bindings = filter(None, [ref() for ref in self._tables.keyrefs()])
        return {binding: self._tables[binding] for binding in bindings}

    def is_ready(self) -> bool:
        """Whether it has been called, and has a checked engine for each set of weights."""
        generals = [table.general for table in self.tables().values()]
        return bool(generals) and all(general and general.has_passed for general in generals)

    def table_for(self, call: Call) -> Table:
        if (error := self._jobs.error) is not None:
            self._jobs.error = None
            raise error
        found = self._tables.get(call.binding)
        return found or self._tables.setdefault(call.binding, Table(call.binding.streak > 0))

    # What serving tells it

    def provide(self, table: Table, call: Call) -> Variant | Declined:
        """No variant holds for the call, or only a provisional one."""
        if not table.variants and (stored := self.stored.get(call.binding.contents)):
            with without_modes(), table.lock():
                stored.restore(self._core, table, call)
        found, waits, why = table.find(call.sizes), self.may_wait and not table.has_served, None
        if found is None and self.failures.reason is None:
            why = self._jobs.do(self._build_general, table, call, waits=waits)
        elif found is not None and self._can_quantize_by(found, call):
            why = self._jobs.do(self._quantize, table, call, waits=waits)
        return why or table.find(call.sizes) or _PENDING

    def respond(
        self, problem: Declined | Fault, table: Table, variant: Variant, call: Call
    ) -> Declined | Fault | None:
        """A variant has not served the call. Returns why the host does, or None to look again."""
        core = self._core
        if isinstance(problem, Fault):
            if problem.cause is not None and not core.is_repeatable:
                raise problem.cause
            is_lasting = problem.stage == "compare" or not variant.has_passed
            return self._give_up(problem, table, call) if is_lasting else problem
        if isinstance(problem, Unsuited) and not variant.engine.spec.plain:
            self._spec = dataclasses.replace(self._spec, plain=True)
            core.notes["rebuilt"] = f"because {problem}"
        elif isinstance(problem, Inaccurate):
            core.warn(
                f"{core} {problem}. PyTorch or float32 serves until it has a safer mix. Earlier "
                "results may have been as far off; to avoid that, make such calls inside warm_up()."
            )
        else:
            return problem
        self.stored.pop(call.binding.contents, None)
        if variant in table.variants:
            table.start_with()
        return None

    def observe(self, table: Table, variant: Variant, call: Call, seconds: float) -> None:
        """A variant has served a call whose sizes may change."""
        for fixed in table.variants:
            if fixed.contest and fixed.engine.spec.sizes == call.sizes:
                self._score(table, fixed, variant is fixed, seconds)
        is_hot = table.hot_shapes.count(call.sizes) and not self._jobs.has(self._build_fixed, table)
        if is_hot and self._jobs.can_skip_waiting(table, call):
            size = sum(weight.nbytes for weight in call.binding.frozen.values())
            if size <= _MOST_COPIED or not variant.engine.copies_weights:
                self.try_fixed(table, call)

    # What a warm-up and a rehearsal ask of it

    def try_fixed(self, table: Table, call: Call) -> None:
        """Proposes an engine for this call's shape alone."""
        general, core = table.general, self._core
        if not general or not general.has_passed or general.is_provisional or core.generators:
            return
        gains = core.abilities.gains_from_fixed_sizes and not general.engine.spec.reduced
        if gains and len(table.variants) <= _MOST_FIXED and table.hot_shapes.take(call.sizes):
            self._jobs.do(self._build_fixed, table, call, waits=False)

    def calibrate(self, calls: Sequence[Call]) -> None:
        """Chooses a precision by typical calls, which all have the same weights."""
        job = functools.partial(self._quantize, calls=calls)
        self._jobs.do(job, self.table_for(calls[0]), calls[0], waits=True)

    def prepare(self, made_up: Call) -> None:
        """Builds an engine. The first real call checks it, or meets its fault."""
        self._jobs.do(self._build_unchecked, self.table_for(made_up), made_up, waits=True)

    # The jobs

    def _build_general(self, order: Order) -> Declined | None:
        table, call = order.table, order.call
        if self.failures.reason is not None or table.find(call.sizes):
            return None
        variant = self._new_general(order)
        if order.was_written():
            return Declined(WRITTEN)
        if isinstance(variant, Fault):
            self._blame(variant, order)
            return None
        # A check of an image has no rows to leave out, so its other sizes are checked ahead.
        checks_ahead = _has_images_of_any_size(self._core) and not (WORKER.waits or self.quantizer)
        if checks_ahead or not order.is_awaited:  # Until it passes, a call checks it as it serves.
            self.checker.first(variant, call, order.was_written)
            if checks_ahead and variant.has_passed:
                self.checker.ahead(variant, call)
            if order.was_written():
                return Declined(WRITTEN)
        table.start_with(variant)
        return self._quantize(order) if self._can_quantize_by(variant, call) else None

    def _build_unchecked(self, order: Order) -> None:
        core, quantizer = self._core, self.quantizer
        if order.table.variants or isinstance(variant := self._new_general(order), Fault):
            return
        example, spec = core.example(order.call), variant.engine.spec
        if quantizer and core.verifies and (choice := quantizer.resume(spec, example)):
            variant = self._chosen(choice, variant, [])
        if not order.was_written():
            order.table.start_with(variant)

    def _new_general(self, order: Order) -> Variant | Fault:
        core, call, start = self._core, order.call, time.perf_counter()
        if self._spec.is_single and not core.sizes.is_single(call.inputs):
            self._spec = dataclasses.replace(self._spec, is_single=False)
        spec = dataclasses.replace(self._spec, copies=order.table.make_room(core, call))
        if isinstance(engine := build(core.example(call).region(), spec), Fault):
            return engine
        core.notes.update(engine.notes, lowering_seconds=round(time.perf_counter() - start, 3))
        return Variant.of(core, engine, core.new_checks(), is_provisional=bool(self.quantizer))

    def _can_quantize_by(self, variant: Variant, call: Call) -> bool:
        """Outside a warm-up, the first call whose inputs are not flat chooses the precision."""
        if (
            not (self.quantizer and variant.is_provisional)
            or call.binding in self.quantizer.samples
        ):
            return False
        return fingerprint(self._core.module, call.inputs) is not None

    def _quantize(self, order: Order, calls: Sequence[Call] = ()) -> Declined | None:
        table, now = order.table, order.table.general
        if self.quantizer is None or now is None or not (calls or now.is_provisional):
            return None
        if not now.has_passed:
            self.checker.first(now, order.call, order.was_written)
        fitting = [self._core.example(c) for c in calls or [order.call] if now.holds(c.sizes)]
        choice = now.has_passed and self.quantizer.choose(now.engine, order.call.binding, fitting)
        if not choice:
            return None
        if order.was_written():
            return Declined(WRITTEN)
        chosen = self._chosen(choice, now, [example.args for example in fitting])
        if table.general is now:
            is_outdated = choice.engine is None and now.engine.spec.precision
            table.start_with(*[] if is_outdated else [chosen])
        return None

    def _chosen(self, choice: Choice, now: Variant, calls: Sequence[Sequence[object]]) -> Variant:
        self._core.notes["precision"] = choice.note
        if choice.layers:
            self._core.notes["layers"] = list(choice.layers)
        for warning in choice.warnings:
            self._core.warn(warning)
        if choice.engine is not None and choice.engine.spec.mix and now.checks:
            now.checks.watch_magnitudes(calls)
        engine = choice.engine or now.engine
        return dataclasses.replace(now, engine=engine, has_passed=True, is_provisional=False)

    def _build_fixed(self, order: Order) -> None:
        core, table, call, general = self._core, order.table, order.call, order.table.general
        if general is None:
            return
        spec = dataclasses.replace(general.engine.spec, sizes=call.sizes, cache=self._spec.cache)
        engine = build((example := core.example(call)).region(), spec)
        got = engine if isinstance(engine, Fault) else engine.run(example.inputs)
        wrong = got if isinstance(got, Declined | Fault) else self.checker.wrong(spec, example, got)
        if order.was_written() or table.general is not general:
            return
        if wrong is None and not isinstance(engine, Fault):
            fixed = Variant.of(core, engine, general.checks, has_passed=True)
            fixed.contest = Turns(), Tally()
            table.variants = fixed, *table.variants
        elif not isinstance(wrong, Declined):
            core.notes["no fixed shape"] = what = f"its engine for {list(call.sizes)} {wrong}"
            if core.options.on_error == "raise":
                raise FxsplitError(f"{core} keeps its general engine, since {what}")

    def _score(self, table: Table, fixed: Variant, has_served: bool, seconds: float) -> None:
        if (contest := fixed.contest) is None:
            return
        turns, tally = contest
        if (general := turns.add(has_served, seconds)) is not None:
            tally.add(general, seconds)
        if tally.has_won(turns):
            fixed.contest = None
            kept = (v.engine.spec.sizes for v in table.variants if not v.contest)
            self._core.notes["fixed shapes"] = sorted(map(list, filter(None, kept)))
        elif turns.is_over or not tally.is_open:
            table.variants = tuple(variant for variant in table.variants if variant is not fixed)

    def _give_up(self, fault: Fault, table: Table, call: Call) -> Declined:
        """The search for the nodes at fault holds a call up only if that may compile."""
        core, options = self._core, self._core.options
        waits = options.on_miss == "compile" or options.on_error == "raise"
        if not (waits := waits or fault.stage != "compare") and self.failures.reason is None:
            self.failures.reason = f"it {fault}"
            self._close()
            core.warn(f"{core} {fault}, so PyTorch serves while the cause is sought. {EARLIER}")
        self._jobs.do(functools.partial(self._blame, fault), table, call, waits=waits)
        return _PENDING

    def _blame(self, fault: Fault, order: Order) -> None:
        self.failures.blame(fault, order.call, any(t.has_served for t in self.tables().values()))
        self._close()

    def _close(self) -> None:
        self.stored = {}
        for table in self.tables().values():
            table.start_with()


def _has_images_of_any_size(core: Core) -> bool:
    convolution = torch.ops.aten.convolution.default
    has_two_sides = len(core.sizes.places) - len(core.sizes.batches) > 1
    return has_two_sides and bool(
        core.module.graph.find_nodes(op="call_function", target=convolution)
    )
