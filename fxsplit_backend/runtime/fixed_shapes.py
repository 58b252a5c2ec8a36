"""The builder's work for hot shapes: an engine for one shape, which stays if it is faster."""

import dataclasses
from typing import Any

from fxsplit_backend.errors import Declined, FxsplitError
from fxsplit_backend.runtime.checker import Checker
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.failures import EARLIER
from fxsplit_backend.runtime.jobs import Jobs, Task
from fxsplit_backend.runtime.table import Table, Variant
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets.build import Fault, build
from fxsplit_backend.tuning.timer import Tally, Turns

#: At most so many engines for one shape each stand beside the general one.
_MOST_FIXED = 2
#: Outside a warm-up, a hot shape gets no engine that would copy more bytes of weights than this.
_MOST_COPIED = 256 << 20


class FixedShapes:
    """Adds such variants to one piece's tables, times them, and removes those that lose."""

    def __init__(self, core: Core, jobs: Jobs, checker: Checker) -> None:
        self._core, self._jobs, self._checker = core, jobs, checker

    def observe(self, table: Table, variant: Variant, call: Call, seconds: float) -> None:
        """Counts and times a call whose sizes may change, which the variant has served."""
        for fixed in table.variants:
            if fixed.timing and fixed.engine.spec.sizes == call.sizes:
                self._score(table, fixed, variant is fixed, seconds)
        if table.hot_shapes.count(call.sizes) and not WORKER.waits and self._may_try(table, call):
            size = sum(weight.nbytes for weight in call.binding.frozen.values())
            if size <= _MOST_COPIED or not variant.engine.copies_weights:
                self._jobs.offer(self._build, table, call)

    def try_now(self, table: Table, call: Call) -> None:
        """Builds an engine for this call's shape alone, and puts it on trial."""
        if self._may_try(table, call):
            self._jobs.do(self._build, table, call, waits=True)

    def drop_faulty(self, table: Table, fixed: Variant, call: Call, fault: Fault) -> None:
        """Drops an engine that was wrong. If the general one is too, its own check tells of it."""
        self._drop(table, fixed)
        general, core = table.general, self._core
        if general and not isinstance(self._checker.check_first(general, call), Fault):
            core.warn(f"{core} drops its engine for one shape, which {fault}. {EARLIER}")

    def _may_try(self, table: Table, call: Call) -> bool:
        general, core = table.general, self._core
        if not general or not general.has_passed or general.is_provisional or core.generators:
            return False
        gains = core.abilities.gains_from_fixed_sizes and not general.engine.spec.reduced
        gains &= not (table.padding and table.padding.can_pack and table.is_padded(call))
        count = sum(bool(variant.engine.spec.sizes) for variant in table.variants)
        return gains and count < _MOST_FIXED and table.hot_shapes.may_try(call.sizes)

    def _build(self, task: Task) -> None:
        core, table, call, general = self._core, task.table, task.call, task.table.general
        if general is None or not self._may_try(table, call):
            return
        table.hot_shapes.tried |= {call.sizes}
        own: dict[str, Any] = {"sizes": call.sizes, "packed": False, "cache": core.options.cache}
        spec = dataclasses.replace(general.engine.spec, **own)
        engine = build((example := core.example(call)).region(), spec)
        got = engine if isinstance(engine, Fault) else engine.run(example.inputs)
        wrong = (
            got if isinstance(got, Declined | Fault) else self._checker.compare(spec, example, got)
        )
        if task.was_written() or table.general is not general:
            return
        if wrong is None and not isinstance(engine, Fault):
            fixed = Variant.of(core, engine, general.checks, has_passed=True)
            fixed.timing = Turns(), Tally()
            table.variants = fixed, *table.variants
        elif not isinstance(wrong, Declined):
            core.notes["no fixed shape"] = what = f"its engine for {list(call.sizes)} {wrong}"
            # A difference may come of a weight that is not frozen, and was written meanwhile.
            if core.options.on_error == "raise" and isinstance(wrong, Fault):
                raise FxsplitError(f"{core} keeps its general engine, since {what}")

    def _score(self, table: Table, fixed: Variant, has_served: bool, seconds: float) -> None:
        if (timing := fixed.timing) is None:
            return
        turns, tally = timing
        if (general := turns.add(has_served, seconds)) is not None:
            tally.add(general, seconds)
        if tally.has_won(turns):
            fixed.timing = None
            self._note(table)
        elif turns.is_over or not tally.is_open:
            self._drop(table, fixed)

    def _drop(self, table: Table, fixed: Variant) -> None:
        table.variants = tuple(variant for variant in table.variants if variant is not fixed)
        self._note(table)

    def _note(self, table: Table) -> None:
        kept = (variant.engine.spec.sizes for variant in table.variants if not variant.timing)
        self._core.notes.pop("fixed shapes", None)
        if shapes := sorted(map(list, filter(None, kept))):
            self._core.notes["fixed shapes"] = shapes
