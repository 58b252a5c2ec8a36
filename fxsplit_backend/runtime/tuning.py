"""Autotuning: on a piece's first call, times each target and the host, and keeps the fastest."""

import dataclasses
import functools
import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.cache import key_of
from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.graph.values import acts_on_the_world, is_opaque, tensors_of, unpacked_from
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.plan.support import ask
from fxsplit_backend.runtime.entrant import Entrant
from fxsplit_backend.runtime.threads import sharing_cores
from fxsplit_backend.runtime.trial import RandomState
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import ENTRY_POINT_GROUP, target_named

HOST = "host"
_FORMAT = 2
_ROUNDS = 7
_BURST_SECONDS = 0.02
#: The planned target stays unless another is this much faster, so that noise changes no plan.
_MARGIN = 0.97


@dataclass(frozen=True)
class Choice:
    """`winner` is None for the host. `note` goes in the report."""

    winner: Entrant | None
    note: dict[str, Any]

    @property
    def target(self) -> Target | None:
        return None if self.winner is None else self.winner.acc.piece.target


def can_be_timed(piece: Piece) -> bool:
    """Timing runs a piece many times, which must not show."""
    return not any(is_opaque(node) or acts_on_the_world(node) for node in piece.nodes)


def rivals(captured: CapturedGraph) -> tuple[Target, ...]:
    """The user's targets, or with "auto" every installed one that serves inference on the CPU."""
    on_cpu = all(t.is_cpu for node in captured.graph.graph.nodes for t in tensors_of(node))
    if captured.options.targets != "auto" or captured.kind != "inference" or not on_cpu:
        return captured.targets
    found = {target.name: target for target in captured.targets}
    vendors = sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP).names)
    for name in ("openvino", "onnxruntime", "inductor", *vendors):
        try:
            found.setdefault(name, target_named(name))
        except ImportError:
            continue
    return tuple(found.values())


class Contest:
    """Runs one piece: as planned until its target has served a call, and then on the fastest.

    So a fault or a call that the engine declines has the same effects as without autotuning.
    `enter` makes a target's entrant, and `decided` hears the choice.
    """

    def __init__(
        self,
        options: Options,
        plan: Plan,
        piece: Piece,
        module: GraphModule,
        targets: Sequence[Target],
        enter: Callable[[Target], Entrant],
        decided: Callable[[Choice], None],
    ) -> None:
        self._options, self._plan, self._piece, self._module = options, plan, piece, module
        self._make_entrant, self._decided = enter, decided
        self._entrants: dict[int, Entrant] = {}
        self._run: Callable[..., Any] | None = None
        assert piece.target is not None
        self._targets = dict.fromkeys([piece.target, *targets])
        self._planned = piece.target.name

    @functools.cached_property
    def _candidates(self) -> dict[str, Target | None]:
        found: dict[str, Target | None] = {}
        nodes = [node for node in self._piece.nodes if unpacked_from(node) is None]
        for target in self._targets:
            if target is self._piece.target or all(ask(target, node) is None for node in nodes):
                twins = sum(name.partition(" #")[0] == target.name for name in found)
                found[f"{target.name} #{twins + 1}" if twins else target.name] = target
        return found if self._options.require_full else {**found, HOST: None}

    def _enter(self, target: Any) -> Entrant:
        if id(target) not in self._entrants:
            self._entrants[id(target)] = self._make_entrant(target)
        return self._entrants[id(target)]

    def __call__(self, *args: Any) -> Any:
        with _torch.compiling():
            if self._run is None:
                note = self._stored(args)
                if note is None or note["chosen"] == self._planned:
                    before, planned = RandomState(self._module), self._enter(self._piece.target)
                    results = planned.acc.run(*args)
                    if not planned.was_served:
                        return results
                    before.restore()
                self._choose(note or self._time(args))
        assert self._run is not None
        return self._run(*args)

    def _choose(self, note: dict[str, Any]) -> None:
        target = self._candidates[note["chosen"]]
        self._decided(Choice(None if target is None else self._enter(target), note))
        self._run = self._runner(note["chosen"])

    def _runner(self, name: str) -> Callable[..., Any]:
        target = self._candidates[name]
        return self._module.forward if target is None else self._enter(target).acc.run

    def _stored(self, args: Sequence[Any]) -> dict[str, Any] | None:
        """An earlier choice, if it still works."""
        cache = self._options.cache
        stored = None if cache is None else cache.get(self._key(args))
        if stored is None:
            return None
        note = json.loads(stored.tobytes())
        usable = note.pop("format") == _FORMAT and self._failure(note["chosen"], args) is None
        return {**note, "stored": True} if usable else None

    def _failure(self, name: str, args: Sequence[Any]) -> str | None:
        """Why a rival of the planned target cannot serve this call."""
        target = self._candidates[name]
        if target is None or target is self._piece.target:
            return None
        try:
            with RandomState(self._module):
                return self._enter(target).failure_on(args)
        except FxsplitError as error:
            if self._options.targets != "auto":  # on_error="raise" is for the user's own targets.
                raise
            return str(error)

    def _key(self, args: Sequence[Any]) -> str:
        given = [(a.shape, a.stride(), a.dtype) if torch.is_tensor(a) else a for a in args]
        engines = [(name, type(t), t and t.describe()) for name, t in self._candidates.items()]
        options = self._options
        settings = options.precision, options.tolerance, options.freeze_weights, options.on_error
        context = torch.__version__, torch.get_num_threads(), len(self._plan.pieces) > 1
        return key_of(["tuning", self._module.code, given, engines, settings, context])

    def _time(self, args: Sequence[Any]) -> dict[str, Any]:
        console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        title = f"fxsplit: tuning {self._piece.name}"
        runs: dict[str, Callable[..., Any]] = {}
        failures: dict[str, str] = {}
        with RandomState(self._module), console.status(title, refresh_per_second=1) as status:
            for name in self._candidates:
                status.update(f"{title}: compiling for {name}")
                if failure := self._failure(name, args):
                    failures[name] = failure
                else:
                    runs[name] = self._in_place(name, self._runner(name))
            status.update(f"{title}: timing")
            rounds = [{n: _burst(run, args) for n, run in runs.items()} for _ in range(_ROUNDS)]
        seconds = {name: statistics.median(r[name] for r in rounds) for name in runs}
        chosen = min(seconds, key=lambda n: seconds[n] * (_MARGIN if n == self._planned else 1))
        micro = {name: round(value * 1e6, 1) for name, value in seconds.items()}
        listed = ", ".join(f"{name} {value / 1e3:.3f} ms" for name, value in micro.items())
        console.print(f"{title}: {listed}; chose {chosen}")
        for name, failure in failures.items():
            console.print(f"{title}: left out {name}, because {failure}")
        note = {"chosen": chosen, "microseconds": micro} | (
            {"failed": failures} if failures else {}
        )
        if (cache := self._options.cache) is not None:
            text = json.dumps({"format": _FORMAT, **note})
            cache.put(self._key(args), lambda path: path.write_text(text))
        return note

    def _in_place(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run` as it would be in the plan. At a cut, the host then reads what it has made."""
        piece = dataclasses.replace(self._piece, target=self._candidates[name])
        pieces = tuple(piece if other is self._piece else other for other in self._plan.pieces)
        plan = dataclasses.replace(self._plan, pieces=pieces)
        run = sharing_cores(piece, run, plan)
        if len(pieces) == 1:
            return run
        return lambda *args: _torch.tree_map_only(torch.Tensor, _read, run(*args))


def _read(tensor: torch.Tensor) -> None:
    tensor.clone()


def _burst(run: Callable[..., Any], args: Sequence[Any]) -> float:
    """The first call is left out: it shares the cores with the last candidate's threads."""
    run(*args)
    times: list[float] = []
    while sum(times) < _BURST_SECONDS:
        start = time.perf_counter()
        run(*args)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
