"""A piece's tables as data, for a process with the same weights."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.ir.program import Padding
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.table import Table, Variant
from fxsplit_backend.targets.build import Fault
from fxsplit_backend.targets.stored import StoredEngine
from fxsplit_backend.tuning.hot_shapes import Sizes
from fxsplit_backend.verify.schedule import CheckSchedule
from fxsplit_backend.weights.binding import WeightBinding

_LASTING_NOTES = {"precision", "layers", "rebuilt", "fixed shapes", "picked rows", "padding"}
_LASTING_NOTES |= {"autotune"}


@dataclass(frozen=True)
class StoredTable:
    """The general engine is the last. `checks` has each one's verdicts, which some share."""

    engines: list[StoredEngine]
    checks: list[CheckSchedule | None]
    has_passed: bool
    is_provisional: bool
    tried: frozenset[Sizes]
    notes: dict[str, Any]
    padding: Padding | None

    def restore(self, core: Core, table: Table, call: Call) -> bool:
        """Fills an empty table, or returns False. Only this call's engine is loaded at once."""
        if table.variants:
            return True
        table.padding = self.padding
        packs = bool(self.padding and self.padding.can_pack) and table.is_padded(call)
        fitting = (e for e in self.engines if e.spec.sizes in ((), call.sizes))
        due = next((e for e in fitting if bool(e.spec.packed) == packs), self.engines[-1])
        is_same = all(stored.contents is not None for stored in self.engines)
        has_passed = is_same and self.has_passed and bool(self.checks[-1] or not core.verifies)
        carried = functools.cache(lambda checks: core.new_checks(checks if has_passed else None))
        variants = []
        for stored, checks in zip(self.engines, map(carried, self.checks), strict=True):
            engine = stored.engine(core.example(call), is_due=stored is due)
            if isinstance(engine, Fault):
                core.warn(f"{core} is compiled again, since its saved engine {engine}.")
                return False
            variants.append(Variant.of(core, engine, checks, has_passed=has_passed))
        variants[-1].is_provisional = self.is_provisional
        core.notes.update(self.notes, cache="loaded")
        table.variants, table.hot_shapes.tried = tuple(variants), self.tried
        table.has_tried_both = sum(not stored.spec.sizes for stored in self.engines) > 1
        return True


def store(
    core: Core, tables: Mapping[WeightBinding, Table], *, only_cached: bool
) -> dict[Hashable, StoredTable]:
    """By the contents of their weights. A table whose weights have changed is left out."""
    found = {}
    notes = {key: note for key, note in core.notes.items() if key in _LASTING_NOTES}
    for binding, table in tables.items():
        variants, held = [v for v in table.variants if not v.timing], binding.hold()
        if only_cached and not all(variant.engine.is_cached for variant in variants):
            continue
        if variants and held is not None and binding.is_in_place():
            engines, general = [StoredEngine.of(v.engine) for v in variants], variants[-1]
            carried = {v.checks: v.checks and v.checks.carried_over() for v in variants}
            checks = [carried[variant.checks] for variant in variants]
            tried = table.hot_shapes.tried - {
                v.engine.spec.sizes for v in table.variants if v.timing
            }
            if binding.is_intact():
                facts = general.has_passed, general.is_provisional, tried, notes, table.padding
                found[binding.contents] = StoredTable(engines, checks, *facts)
    return found
