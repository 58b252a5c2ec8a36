"""An acc piece at run time: lowered and checked on its first call, with the host behind it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.errors import Declined, FxsplitError, warn
from fxsplit_backend.graph.values import acts_on_the_world, is_weight, value_of
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.runtime import trial
from fxsplit_backend.runtime.boundary import separate
from fxsplit_backend.runtime.layout import layout_restorer
from fxsplit_backend.runtime.lowering import Lowering, Measured
from fxsplit_backend.runtime.trial import Fault
from fxsplit_backend.verify.verdict import judge
from fxsplit_backend.weights.binding import WeightBinding
from fxsplit_backend.weights.snapshot import Snapshots
from fxsplit_backend.weights.watch import WeightWatch


class AccPiece:
    """`count` hears of each call, with the reason if the host served it; `evict`, of culprits."""

    def __init__(
        self,
        piece: Piece,
        module: GraphModule,
        options: Options,
        lowering: Lowering,
        count: Callable[[str | None], None],
        evict: Callable[[Piece, Sequence[Refusal], str], None],
    ) -> None:
        assert piece.target is not None
        self.piece, self._target = piece, piece.target
        self._options, self._lowering = options, lowering
        self._count, self._evict = count, evict
        shell, self._core = separate(module, piece.target, self._compute)
        self.run = shell.forward
        graph = self._core.graph
        results: Any = graph.output_node().args[0]
        placeholders = graph.find_nodes(op="placeholder")
        traced_args = list(map(value_of, placeholders))
        self._layouts = [layout_restorer(value_of(node), traced_args) for node in results]
        self._repeatable = not any(map(acts_on_the_world, graph.nodes))
        self._weights = [i for i, node in enumerate(placeholders) if is_weight(node)]
        freeze = options.freeze_weights and piece.target.freezes_weights
        self._variants = WeightWatch(self._weights if freeze else (), self.__str__)
        self._evicted: str | None = None
        self._warned: set[str] = set()

    def __str__(self) -> str:
        return f"{self.piece.name} on {self._target.name}"

    def _compute(self, *args: Any) -> Sequence[Any]:
        try:
            variant = self._variants.find(args)
            if variant is None or not variant.checked:
                results = self._first_call(args)
            else:
                results = self._later_call(variant, args)
        except Declined as declined:
            reason = str(declined)
        else:
            return [restore(r, args) for restore, r in zip(self._layouts, results, strict=True)]
        return self._on_host(args, reason)  # Outside the handler: eager's error has no other cause.

    def _later_call(self, variant: WeightBinding, args: Sequence[Any]) -> Sequence[Any]:
        assert variant.engine is not None
        try:
            results: Sequence[Any] = variant.engine(*variant.inputs(args))
        except Declined:
            raise
        except Exception as error:
            if not self._repeatable:
                raise
            fault = Fault.raised("run", error)
        else:
            self._count(None)
            return results
        if self._options.on_error == "raise":
            trial.run_on_host(self._core, args)  # A bad input raises what eager raises.
            raise FxsplitError(f"{self} {fault}") from fault.cause
        raise Declined(f"the engine raised {fault.detail}")

    def _first_call(self, args: Sequence[Any]) -> Sequence[Any]:
        with _torch.compiling():
            if self._evicted is not None:
                # This call began under the old plan, and is counted under the new one.
                self._evict(self.piece, (), self._evicted)
            else:
                snapshots = Snapshots()
                variant = self._variants.add(args, snapshots)
                if not variant.checked:
                    versions, own = self._versions(args), variant.with_own_weights(args)
                    outcome = self._try(variant, own)
                    if not isinstance(outcome, Fault):
                        return outcome
                    if self._repeatable and self._versions(args) != versions:
                        raise Declined("a weight was written while the piece was being checked")
                    self._fail(variant, own, outcome)
        if self._evicted is not None:
            return self._core.forward(*args)
        return self._later_call(variant, args)

    def _versions(self, args: Sequence[Any]) -> list[int]:
        return [args[i]._version for i in self._weights if not args[i].is_inference()]

    def _try(self, variant: WeightBinding, args: Sequence[Any]) -> Sequence[Any] | Fault:
        verify = self._options.verify and self._repeatable
        want = trial.run_on_host(self._core, args) if verify else None
        if variant.engine is None:
            engine = trial.lower(self._lowering, self._core, variant.frozen, args)
            if isinstance(engine, Fault):
                return engine
            variant.engine = engine
        if isinstance(variant.engine, Measured):
            want = None
        outcome = trial.check(variant.engine, self._core, variant.frozen, args, want)
        if not isinstance(outcome, Fault):
            variant.checked = True
            self._count(None)
        elif outcome.cause is not None and not self._repeatable:
            raise outcome.cause
        return outcome

    def _fail(self, variant: WeightBinding, args: Sequence[Any], fault: Fault) -> None:
        if self._repeatable and not self._options.verify:
            trial.run_on_host(self._core, args)  # A bad input raises what eager raises.
        search = self._options.verify and self._repeatable
        verdict = judge(self.piece, self._core, variant.frozen, args, fault, self._options, search)
        if self._options.on_error == "raise":
            raise FxsplitError(verdict.finding) from fault.cause
        reason = f"on its first call it {fault}"
        self._evict(self.piece, verdict.refusals, reason)
        self._evicted = reason
        warn(f"{verdict.finding} {verdict.consequence}")

    def _on_host(self, args: Sequence[Any], reason: str) -> Sequence[Any]:
        results: Sequence[Any] = self._core.forward(*args)
        self._count(reason)
        kind = reason.partition(":")[0]
        if kind not in self._warned:
            self._warned.add(kind)
            warn(
                f"{self} left a call to the host, because {reason}. The result is PyTorch's, and "
                "the engine stays on; fxsplit_backend.record() counts such calls."
            )
        return results
