"""What the checks of a graph's engines have shown, apart from the graph."""

from collections.abc import Hashable
from dataclasses import replace

from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.target import Spec
from fxsplit_backend.verify.schedule import CheckSchedule

#: By the name of a piece, the contents of its weights and the way that its engine was built.
Verdicts = dict[Hashable, CheckSchedule]


def new_verdicts(graph: CompiledGraph) -> Verdicts:
    """All of them, if this process has checked any engine. An engine at fault has none."""
    pieces, found = graph.acc_pieces(), Verdicts()
    for acc in pieces if any(acc.core.notes.get("checks") for acc in pieces) else ():
        for binding, table in acc.builder.tables().items():
            for variant in table.variants:
                if variant.has_passed and variant.checks and not variant.engine.spec.sizes:
                    key = acc.core.piece.name, binding.contents, _way(variant.engine.spec)
                    found[key] = variant.checks.carried_over()
    return found


def take_verdicts(graph: CompiledGraph, verdicts: Verdicts) -> None:
    """For a graph that has just been loaded."""
    for acc in graph.acc_pieces():
        for contents, table in acc.builder.stored.items():
            later = {
                own: verdicts.get((acc.core.piece.name, contents, _way(engine.spec)), own)
                for engine, own in zip(table.engines, table.checks, strict=True)
                if not engine.spec.sizes  # Those for one shape share the general one's.
            }
            checks = [later.get(own, own) for own in table.checks]
            acc.builder.stored[contents] = replace(table, checks=checks)


def _way(spec: Spec) -> Hashable:
    return spec.is_single, spec.plain, spec.copies, spec.precision, spec.packed
