"""The builder's work for padding: an engine for padded calls and one for the others, and a note.

Either is right for any call. The general engine is the one that the first call needed.
"""

import dataclasses
import statistics

import torch

from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined, FxsplitError
from fxsplit_backend.graph.origin import module_path, source_of
from fxsplit_backend.graph.values import op_name
from fxsplit_backend.ir.evaluate import evaluate
from fxsplit_backend.ir.program import Padding
from fxsplit_backend.runtime.checker import Checker
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.jobs import Jobs, Task
from fxsplit_backend.runtime.table import Table, Variant
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets.build import Fault, build

#: An unpadded call loses little on the engine for padded ones, so this many earn their own.
_UNPADDED_CALLS = 8
#: Where padding is only for the note, so many calls are looked at, and then one in `_SELDOM`.
_EARLY_CALLS, _SELDOM = 64, 17
RESULTS = "its results, which hold the padded positions"
_NOT_RETURNED = "a result that skip_padding has to leave as it is, as one that crosses a cut"
_OBSTACLES = {
    "result": RESULTS,
    "reader": "{}, which reads the padded positions",
    "mask": "a mask that is not low enough to hide them for sure, as minus infinity would be",
    "values": "{}, where they cannot be shown to stay finite",
}


class PaddingVariants:
    """Adds the second variant to one piece's tables."""

    def __init__(self, core: Core, jobs: Jobs, checker: Checker) -> None:
        self._core, self._jobs, self._checker = core, jobs, checker
        self._calls, self._shares = 0, list[list[float]]()

    def observe(self, table: Table, variant: Variant, call: Call) -> bool:
        """Of a call that the variant has served. Returns whether it is one for a packed engine."""
        assert table.padding is not None
        self._calls += 1
        if not table.padding.can_pack and self._calls > _EARLY_CALLS and self._calls % _SELDOM:
            return False
        is_padded = table.is_padded(call)
        if is_padded and not table.padded_calls & (table.padded_calls + 1):
            self._note(table.padding, call, variant.is_packed)
        table.padded_calls += is_padded
        is_due = is_padded or self._calls - table.padded_calls >= _UNPADDED_CALLS
        if is_due and self._lacks(table, is_padded) and not WORKER.waits:
            if self._core.options.on_miss == "compile":  # The call builds it if the worker cannot.
                self._jobs.do(self._build, table, call, waits=False)
            else:
                self._jobs.offer(self._build, table, call)
        return is_padded and table.padding.can_pack

    def try_now(self, table: Table, call: Call) -> None:
        if self._lacks(table, table.is_padded(call)):
            self._jobs.do(self._build, table, call, waits=True)

    def _lacks(self, table: Table, is_padded: bool) -> bool:
        general = table.general
        if table.has_tried_both or not (general and table.padding and table.padding.can_pack):
            return False
        return general.is_packed != is_padded and general.has_passed and not general.is_provisional

    def _build(self, task: Task) -> None:
        core, table, call, general = self._core, task.table, task.call, task.table.general
        if general is None or not self._lacks(table, is_padded := not general.is_packed):
            return
        table.has_tried_both = True
        spec = dataclasses.replace(general.engine.spec, packed=is_padded, cache=core.options.cache)
        engine = build((example := core.example(call)).region(), spec)
        got = engine if isinstance(engine, Fault) else engine.run(example.inputs)
        is_run = not isinstance(got, Declined | Fault)
        wrong = self._checker.compare(spec, example, got) if is_run else got  # type: ignore[arg-type]
        if task.was_written() or table.general is not general:
            table.has_tried_both = False
        elif wrong is None and not isinstance(engine, Fault):
            other = Variant.of(core, engine, core.new_checks(), has_passed=True)
            if other.checks and spec.mix:
                other.checks.watch_magnitudes([example.args])
            table.variants = *table.variants[:-1], other, general
            if is_padded and table.padding:
                self._note(table.padding, call, True)
        elif isinstance(wrong, Declined):
            table.has_tried_both = table.padded_calls > _UNPADDED_CALLS  # Another call may do.
        else:
            self.tell_of(f"for {'' if is_padded else 'un'}padded calls {wrong}")

    def tell_of(self, fault: str, remark: str = "") -> None:
        message = f"{self._core} does without a second engine, since the one {fault}."
        if self._core.options.on_error == "raise":
            raise FxsplitError(message)
        self._core.warn(f"{message} {remark}".strip())

    @without_modes()
    def _note(self, padding: Padding, call: Call, is_packed: bool) -> None:
        """From ever fewer of the padded calls."""
        if padding.real is None:
            return
        with torch.no_grad():
            found = evaluate(padding.real, call.binding.inputs(call.inputs), lambda _, t: t)
        self._shares.append([1 - int(real.sum()) / real.numel() for real in (found[0], found[-1])])
        share, hidden = map(statistics.mean, zip(*self._shares, strict=True))
        if not share:
            return
        note: dict[str, object] = {"share_of_tokens": round(share, 3)}
        if padding.share and hidden:
            work = "share_of_work_skipped" if is_packed else "share_of_work_to_skip"
            note[work] = round(hidden * padding.share, 3)
        if obstacle := padding.obstacle if hidden else "mask":
            is_asked = obstacle == "result" and self._core.options.skip_padding
            words = _NOT_RETURNED if is_asked else _OBSTACLES[obstacle]
            note["kept_by"] = words.format(self._place(padding.node))
        self._core.notes["padding"] = note

    def _place(self, name: str | None) -> str:
        node = next((node for node in self._core.piece.nodes if node.name == name), None)
        if node is None:
            return "an operator"
        source, path = source_of(node), module_path(node)
        return op_name(node) + f" at {source}" * bool(source) + f", in {path}" * bool(path)
