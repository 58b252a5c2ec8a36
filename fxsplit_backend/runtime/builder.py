"""Changes a piece's tables: it builds what is proposed, checks it, times it and installs it."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Hashable, Sequence

import torch

from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined, Unsuited
from fxsplit_backend.kv_cache.nodes import is_a_step
from fxsplit_backend.precision.halves import Choice
from fxsplit_backend.precision.quantizer import Quantizer
from fxsplit_backend.runtime.checker import WRITTEN, Checker, Inaccurate
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.failures import EARLIER, Failures, Pending
from fxsplit_backend.runtime.fixed_shapes import FixedShapes
from fxsplit_backend.runtime.jobs import Jobs, Task
from fxsplit_backend.runtime.padding import PaddingVariants
from fxsplit_backend.runtime.stored import StoredTable
from fxsplit_backend.runtime.table import Table, Variant
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Fault, build
from fxsplit_backend.verify.schedule import fingerprint
from fxsplit_backend.weights.binding import WeightBinding

_PENDING = Pending("its engine is being built")
#: A single call that is so many times its tolerance off starts a search for a safer mix.
_FAR_OFF = 2
_PROVISIONAL = {"used": "float32", "because": "no call with varied inputs has shown the error yet"}


class Builder:
    """Builds the engines of one piece, which has `share` of the tolerance.

    `stored` has the tables of an earlier process, by the contents of their weights.
    """

    def __init__(self, core: Core, share: float) -> None:
        self._core, self._jobs = core, Jobs(core)
        self.checker = Checker(core, core.options.tolerance * share)
        self.failures = Failures(core)
        self.fixed_shapes = FixedShapes(core, self._jobs, self.checker)
        self.padding = PaddingVariants(core, self._jobs, self.checker)
        self.quantizer = (
            Quantizer(core.target, core.options, share) if core.options.precision else None
        )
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
        return found or self._tables.setdefault(call.binding, Table(call.binding.is_a_change))

    # What serving tells it

    def provide(self, table: Table, call: Call) -> Variant | Declined:
        """Gets a variant for a call that has none, or only a provisional one."""
        self._restore(table, call)
        found, waits, why = table.find(call), self.may_wait and not table.has_served, None
        if found is None and self.failures.reason is None:
            why = self._jobs.do(self._build_general, table, call, waits=waits)
        elif found is not None and self._can_quantize_by(found, call):
            why = self._jobs.do(self._quantize, table, call, waits=waits)
        return why or table.find(call) or _PENDING

    def _restore(self, table: Table, call: Call) -> None:
        if not table.variants and (stored := self.stored.get(call.binding.contents)):
            with without_modes(), table.lock():
                if not stored.restore(self._core, table, call):
                    self.stored.pop(call.binding.contents, None)

    def respond(
        self, problem: Declined | Fault, table: Table, variant: Variant, call: Call
    ) -> Declined | Fault | None:
        """Acts on a variant's problem. Returns why the host serves, or None to look again."""
        core = self._core
        if isinstance(problem, Fault):
            if problem.cause is not None and not core.is_repeatable:
                raise problem.cause
            if problem.stage == "compare" and variant.engine.spec.sizes:
                self.fixed_shapes.drop_faulty(table, variant, call, problem)
                return None
            is_lasting = problem.stage == "compare" or not variant.has_passed
            if not (is_lasting and variant.is_packed):
                return self._give_up(problem, table, call) if is_lasting else problem
            self.padding.tell_of(f"for padded calls {problem}", EARLIER * table.has_served)
            self._spec, table.padding = dataclasses.replace(self._spec, packed=False), None
        elif isinstance(problem, Unsuited) and not variant.engine.spec.plain:
            self._spec = dataclasses.replace(self._spec, plain=True)
            core.notes["rebuilt"] = f"because {problem}"
        elif not isinstance(problem, Inaccurate):
            return problem
        elif problem.excess <= _FAR_OFF and variant.checks and not variant.checks.missed():
            core.warn(
                f"{core} left a call to the host, because it was a little past the tolerance: it "
                f"{problem.how}. The engine stays on unless that becomes frequent."
            )
            return problem
        elif variant in table.variants:
            assert self.quantizer is not None
            self.quantizer.too_bold = variant.engine.spec.reduced
            table.too_hard = core.copy_of_values(call)
            core.warn(
                f"{core} {problem.how}. PyTorch or float32 serves until it has a safer mix. "
                "Earlier results may have been past it too; to avoid that, make such calls inside "
                "warm_up()."
            )
        self.stored.pop(call.binding.contents, None)
        if variant in table.variants:
            table.start_with()
        found = self.provide(table, call)
        return found if isinstance(found, Declined) else None

    # What a warm-up, a rehearsal and a trace from the background ask of it

    def calibrate(self, calls: Sequence[Call]) -> None:
        """Chooses a precision by typical calls, which all have the same weights."""
        job = functools.partial(self._quantize, calls=calls)
        self._jobs.do(job, self.table_for(calls[0]), calls[0], waits=True)

    def build_ahead(self, call: Call) -> bool:
        """Has the worker build what a later call like this needs. Returns whether that is there."""
        self._restore(table := self.table_for(call), call)
        if table.find(call) is None and self.failures.reason is None:
            self._jobs.offer(self._build_general, table, call, is_needed=True)
            return False
        return self.failures.reason is None

    def check_ahead(self, call: Call, *, batches: bool) -> None:
        for variant in self.table_for(call).variants:
            if variant.has_passed and not variant.engine.spec.sizes:
                self.checker.check_ahead(variant, call, batches=batches)

    def prepare(self, made_up: Call) -> None:
        """Builds an engine. The first real call checks it, or meets its fault."""
        self._jobs.do(self._build_unchecked, self.table_for(made_up), made_up, waits=True)

    # The jobs

    def _build_general(self, task: Task) -> Declined | None:
        table, call = task.table, task.call
        if self.failures.reason is not None or table.find(call):
            return None
        variant = self._new_general(task)
        if task.was_written():
            return Declined(WRITTEN)
        if isinstance(variant, Fault):
            self._blame(variant, task)
            return None
        # A check of an image has no rows to leave out, so its other sizes are checked ahead.
        checks_ahead = _has_images_of_any_size(self._core) and not (WORKER.waits or self.quantizer)
        # Otherwise the call that waits checks the engine as it is served.
        if checks_ahead or not task.is_in_the_call:
            self.checker.check_first(variant, call, task.was_written)
            if checks_ahead and variant.has_passed:
                self.checker.check_ahead(variant, call, batches=False)
            if task.was_written():
                return Declined(WRITTEN)
        if self.failures.reason is None:
            table.start_with(variant)
            table.has_tried_both = self._spec.packed is False
        return self._quantize(task) if self._can_quantize_by(variant, call) else None

    def _build_unchecked(self, task: Task) -> None:
        core, quantizer = self._core, self.quantizer
        if task.table.variants or isinstance(variant := self._new_general(task), Fault):
            return
        example, spec = core.example(task.call), variant.engine.spec
        if quantizer and core.verifies and (choice := quantizer.resume(spec, example)):
            variant = self._chosen(choice, variant)
        if not task.was_written():
            task.table.start_with(variant)

    def _new_general(self, task: Task) -> Variant | Fault:
        core, call, start = self._core, task.call, time.perf_counter()
        if self._spec.is_single and not core.sizes.is_single(call.inputs):
            self._spec = dataclasses.replace(self._spec, is_single=False)
        spec = dataclasses.replace(self._spec, copies=task.table.make_room(core, call))
        if isinstance(engine := build(core.example(call).region(), spec), Fault):
            return engine
        core.notes.update(engine.notes, lowering_seconds=round(time.perf_counter() - start, 3))
        if self.quantizer:
            core.notes["precision"] = _PROVISIONAL
            core.notes.pop("layers", None)
        return Variant.of(core, engine, core.new_checks(), is_provisional=bool(self.quantizer))

    def _can_quantize_by(self, variant: Variant, call: Call) -> bool:
        """Whether the call may choose the precision: outside a warm-up, and if it is not flat."""
        quantizer, binding = self.quantizer, call.binding
        if not (quantizer and variant.is_provisional) or binding in quantizer.samples:
            return False
        if binding.calls % 2 ** min(variant.failed_searches, 10):
            return False
        return bool(quantizer.obstacle) or fingerprint(self._core.module, call.inputs) is not None

    def _quantize(self, task: Task, calls: Sequence[Call] = ()) -> Declined | None:
        table, now = task.table, task.table.general
        if self.quantizer is None or now is None or not (calls or now.is_provisional):
            return None
        if not now.has_passed:
            self.checker.check_first(now, task.call, task.was_written)
        inputs = [table.too_hard.get(i, given) for i, given in enumerate(task.call.inputs)]
        calls = calls or [Call(inputs, task.call.binding, self._core.sizes.of(inputs))]
        fitting = [self._core.example(call) for call in calls if now.holds(call.sizes)]
        table.too_hard = {}
        choice = now.has_passed and self.quantizer.choose(now.engine, task.call.binding, fitting)
        if not choice:
            now.failed_searches += 1
            return None
        if task.was_written():
            return Declined(WRITTEN)
        chosen = self._chosen(choice, now)
        if table.general is now:
            is_outdated = choice.engine is None and now.engine.spec.precision
            table.start_with(*[] if is_outdated else [chosen])
        return None

    def _chosen(self, choice: Choice, now: Variant) -> Variant:
        self._core.notes["precision"] = choice.note
        if choice.layers:
            self._core.notes["layers"] = list(choice.layers)
        for warning in choice.warnings:
            self._core.warn(warning)
        if now.checks:
            now.checks.envelope = choice.envelope
        engine = choice.engine or now.engine
        return dataclasses.replace(now, engine=engine, has_passed=True, is_provisional=False)

    def _give_up(self, fault: Fault, table: Table, call: Call) -> Declined:
        """Has the nodes at fault sought, which holds the call up only if that may compile."""
        core, options = self._core, self._core.options
        waits = options.on_miss == "compile" or options.on_error == "raise"
        waits |= fault.stage != "compare"
        if not waits and self.failures.reason is None:
            self.failures.reason = f"it {fault}"
            self._close()
            core.warn(f"{core} {fault}, so PyTorch serves while the cause is sought. {EARLIER}")
        self._jobs.do(functools.partial(self._blame, fault), table, call, waits=waits)
        return _PENDING

    def _blame(self, fault: Fault, task: Task) -> None:
        self.failures.blame(fault, task.call, any(t.has_served for t in self.tables().values()))
        self._close()

    def _close(self) -> None:
        self.stored = {}
        for table in self.tables().values():
            table.start_with()


def _has_images_of_any_size(core: Core) -> bool:
    convolution = torch.ops.aten.convolution.default
    found = core.module.graph.find_nodes(op="call_function", target=convolution)
    return bool(found) and len(core.sizes.places) - len(core.sizes.batches) > 1
