"""Compares a variant's results with the host's, and notes what has passed."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from fxsplit_backend._torch.random import RandomState
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined, is_out_of_memory
from fxsplit_backend.precision.tokens import error_of
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.failures import EARLIER, Pending
from fxsplit_backend.runtime.table import Variant
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Example, Fault, Results
from fxsplit_backend.verify.ahead import calls_of_other_shapes
from fxsplit_backend.verify.check import check, differs, enough_memory
from fxsplit_backend.verify.rows import some_rows
from fxsplit_backend.verify.schedule import DOUBT, MADE_UP, SHAPE, fingerprint
from fxsplit_backend.weights.snapshot import BYPASSED

WRITTEN = "a weight was written while the piece was being lowered or checked"
_BYPASSED = f"a frozen weight was stale, perhaps on earlier calls too: {BYPASSED}"
_UNQUANTIZABLE = "its lower precision fails on flat inputs, a NaN, an infinity or an integer"


class Inaccurate(Declined):
    """A lower precision is `excess` times its tolerance off, on a call that can choose a safer one.

    `how` has the figures, which the reason for the report leaves out.
    """

    def __init__(self, how: str, excess: float, on_host: Results) -> None:
        super().__init__("its lower precision was past the tolerance")
        self.how, self.excess, self.on_host = how, excess, on_host


class Checker:
    """Checks the variants of one piece. Those in a lower precision may be off by `tolerance`."""

    def __init__(self, core: Core, tolerance: float) -> None:
        self._core, self._tolerance = core, tolerance
        #: What the engine itself took in the latest `check_first`.
        self.engine_seconds = 0.0

    @without_modes()
    def check_first(
        self, variant: Variant, call: Call, was_written: Callable[[], bool] | None = None
    ) -> Results | Declined | Fault:
        """Runs an engine that has not passed a call yet, or that has just differed."""
        core, example = self._core, self._core.example(call)
        was_written, versions = was_written or core.watch_writes(call), core.versions(call)
        compare = core.verifies and variant.engine.spec.precision is None
        before, results, times = RandomState(core.generators), None, [0.0]
        with enough_memory():
            results = check(variant.engine, example, compare=compare, times=times)
        if is_skipped := results is None:
            before.restore()
        if results is None:
            results = check(variant.engine, example, compare=False, times=times)
        self.engine_seconds = times[-1]
        if isinstance(results, Fault):
            if is_out_of_memory(results.cause) and core.is_repeatable:
                return Declined("it ran out of memory")
            # Stale weights are no fault of the engine's.
            if core.is_repeatable and (core.versions(call) != versions or was_written()):
                return Declined(WRITTEN)
            is_bypassed = core.is_repeatable and call.binding.was_bypassed(call.inputs)
            return Declined(_BYPASSED) if is_bypassed else results
        if not isinstance(results, Declined):
            if compare:
                why = DOUBT if variant.has_passed else None
                self._passed(why, variant, example, results, 0, is_skipped)
            variant.has_passed = True
        return results

    @without_modes()
    def check_later(
        self,
        why: str,
        variant: Variant,
        call: Call,
        results: Results,
        seconds: float,
        before: RandomState | None,
    ) -> Results | Declined | Fault:
        """Checks the results that the engine has computed in `seconds`: some rows, or all."""
        core, spec, start = self._core, variant.engine.spec, time.perf_counter()
        example, wrong, is_skipped, times = core.example(call), None, True, list[float]()
        with enough_memory():
            part, its_results = some_rows(example, results, why)
            if part is example or self.compare(spec, part, its_results):
                wrong = self.compare(spec, example, results, before, times)
            is_skipped = False
        if wrong is None:
            # On a new shape both sides make kernels, and a GPU's work is not waited for.
            if times and not is_skipped and why != SHAPE and core.abilities.is_timed_on_cpu:
                sums: Any = Counter(core.notes.get("timed checks"))
                sums.update({"calls": 1, "engine": seconds, "host": sum(times)})
                core.notes["timed checks"] = dict(sums)
            self._passed(why, variant, example, results, time.perf_counter() - start, is_skipped)
            return results
        return wrong if isinstance(wrong, Declined) else self._second_try(wrong, variant, call)

    @without_modes()
    def check_ahead(self, variant: Variant, call: Call, *, batches: bool = True) -> None:
        """Checks other kinds of shape than this call's, so that no request has to."""
        if (checks := variant.checks) is None:
            return
        # The host may refuse a made-up value, such as an index that was cropped out of range.
        with enough_memory(), contextlib.suppress(IndexError, RuntimeError):
            for other in calls_of_other_shapes(self._core.example(call), checks, batches=batches):
                if not variant.holds(self._core.sizes.of(other.args)):
                    continue
                got, spec = variant.engine.run(other.inputs), variant.engine.spec
                if isinstance(got, Declined | Fault):
                    continue
                if (wrong := self.compare(spec, other, got)) is None:
                    self._passed(MADE_UP, variant, other, got, 0, False)
                elif isinstance(wrong, str):  # The first real call of its kind is checked.
                    self._core.notes["not checked ahead"] = f"on a made-up call it {wrong}"

    def compare(
        self,
        spec: Spec,
        example: Example,
        got: Results,
        before: RandomState | None = None,
        times: list[float] | None = None,
    ) -> str | Declined | None:
        """Says how results differ from the host's. In a lower precision that is no fault."""
        if spec.precision is None:
            return differs(example, got, before, times=times)
        start, wanted = time.perf_counter(), example.on_host()
        if times is not None:
            times.append(time.perf_counter() - start)
        if (error := error_of(example.module, spec, got, wanted)) <= self._tolerance:
            if times is not None and "error" in (note := self._core.notes.get("precision", {})):
                self._core.notes["precision"] = {**note, "error": max(note["error"], error)}
            return None
        if error == math.inf or fingerprint(example.module, example.args) is None:
            return Declined(_UNQUANTIZABLE)
        allowed = f"its tolerance is {self._tolerance:.2e}"
        how = f"was off by {error:.2e} in {spec.precision}, and {allowed}"
        return Inaccurate(how, error / self._tolerance, wanted)

    def _second_try(self, wrong: str, variant: Variant, call: Call) -> Results | Declined | Fault:
        """A difference may come of another thread's write, so it has to show again to count."""
        assert variant.checks is not None
        variant.checks.doubt()
        if call.binding.compare(call.inputs):
            return Pending(WRITTEN)
        if not isinstance(again := self.check_first(variant, call), Declined | Fault):
            self._core.warn(
                f"{self._core} was wrong on one call, and right on a second try: it {wrong}. "
                "Either another thread wrote to an input or a weight, or the engine is "
                f"unreliable. {EARLIER}"
            )
        return again

    def _passed(
        self,
        why: str | None,
        variant: Variant,
        example: Example,
        results: Results,
        seconds: float,
        is_skipped: bool,
    ) -> None:
        """A check that was skipped is not due again any sooner than one that passed."""
        assert variant.checks is not None
        core, why = self._core, variant.checks.passed(why, example.args, results, seconds)
        if is_skipped:
            core.notes["checks skipped"] = core.notes.get("checks skipped", 0) + 1
            core.warn(f"{core} ran unchecked on a call, since there was no memory for the check.")
        else:
            counts = core.notes.get("checks", {})
            core.notes["checks"] = {**counts, why: counts.get(why, 0) + 1}
