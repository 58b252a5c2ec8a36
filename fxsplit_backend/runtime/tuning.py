"""Autotuning: on a piece's first call, times each target and the host, and keeps the fastest."""

import dataclasses
import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.cache import key_of
from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.plan.support import ask
from fxsplit_backend.plan.values import acts_on_the_world, is_opaque, tensors_of, unpacked_from
from fxsplit_backend.runtime.threads import sharing_cores
from fxsplit_backend.runtime.trial import RandomState
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import ENTRY_POINT_GROUP, target_named

HOST = "host"
_FORMAT = 1
_ROUNDS = 7
_BURST_SECONDS = 0.02
#: The planned target stays unless another is this much faster, so that noise changes no plan.
_MARGIN = 0.97

#: Makes a piece's runner for a target, and has `failed` called with the reason if it is no use.
Build = Callable[[Target, Callable[[str], None]], Callable[..., Any]]


@dataclass(frozen=True)
class Choice:
    """`target` is None for the host. `note` goes in the report."""

    target: Target | None
    run: Callable[..., Any]
    note: dict[str, Any]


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
    """The candidates for one piece, by name, with the planned target first."""

    def __init__(
        self,
        captured: CapturedGraph,
        plan: Plan,
        piece: Piece,
        module: GraphModule,
        targets: Sequence[Target],
    ) -> None:
        self._options, self._plan, self._piece, self._module = captured.options, plan, piece, module
        self._candidates: dict[str, Target | None] = {}
        nodes = [node for node in piece.nodes if unpacked_from(node) is None]
        assert piece.target is not None
        for target in dict.fromkeys([piece.target, *targets]):
            if target is piece.target or all(ask(target, node) is None for node in nodes):
                twins = sum(name.startswith(target.name) for name in self._candidates)
                self._candidates[f"{target.name} #{twins + 1}" if twins else target.name] = target
        if not self._options.require_full:
            self._candidates[HOST] = None

    def decide(self, args: Sequence[Any], build: Build) -> Choice:
        cache, key = self._options.cache, self._key(args)
        stored = None if cache is None else cache.get(key)
        if stored is not None:
            note = json.loads(stored.tobytes())
            if note.pop("format") == _FORMAT and note["chosen"] in self._candidates:
                with RandomState(self._module):
                    runs = dict(self._working([note["chosen"]], args, build, {}))
                if runs:
                    return self._choice(runs, {**note, "stored": True})
        note, runs = self._time(args, build)
        if cache is not None and note["microseconds"]:
            text = json.dumps({"format": _FORMAT, **note})
            cache.put(key, lambda path: path.write_text(text))
        return self._choice(runs, note)

    def _choice(self, runs: dict[str, Callable[..., Any]], note: dict[str, Any]) -> Choice:
        name = note["chosen"]
        return Choice(self._candidates.get(name), runs.get(name, self._module.forward), note)

    def _key(self, args: Sequence[Any]) -> str:
        given = [(a.shape, a.stride(), a.dtype) if torch.is_tensor(a) else a for a in args]
        engines = [(name, t and t.describe()) for name, t in self._candidates.items()]
        options = self._options
        settings = options.precision, options.tolerance, options.freeze_weights
        context = torch.__version__, torch.get_num_threads(), len(self._plan.pieces) > 1
        return key_of(["tuning", self._module.code, given, engines, settings, context])

    def _working(
        self, names: Sequence[str], args: Sequence[Any], build: Build, failures: dict[str, str]
    ) -> Iterator[tuple[str, Callable[..., Any]]]:
        for name in names:
            target = self._candidates[name]
            reasons: list[str] = []
            run = self._module.forward if target is None else build(target, reasons.append)
            run(*args)
            if reasons:
                failures[name] = reasons[0]
            else:
                yield name, run

    def _time(self, args: Sequence[Any], build: Build) -> tuple[dict[str, Any], dict[str, Any]]:
        console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        title = f"fxsplit: tuning {self._piece.name}"
        runs: dict[str, Callable[..., Any]] = {}
        failures: dict[str, str] = {}
        with RandomState(self._module), console.status(title, refresh_per_second=1) as status:
            for name in self._candidates:
                status.update(f"{title}: compiling for {name}")
                runs.update(self._working([name], args, build, failures))
            status.update(f"{title}: timing")
            timed = {name: self._in_place(name, run) for name, run in runs.items()}
            rounds = [{n: _burst(run, args) for n, run in timed.items()} for _ in range(_ROUNDS)]
        seconds = {name: statistics.median(r[name] for r in rounds) for name in runs}
        planned = next(iter(self._candidates))
        chosen = min(
            seconds, key=lambda n: seconds[n] * (_MARGIN if n == planned else 1), default=HOST
        )
        micro = {name: round(value * 1e6, 1) for name, value in seconds.items()}
        listed = ", ".join(f"{name} {value / 1e3:.3f} ms" for name, value in micro.items())
        console.print(f"{title}: {listed}; chose {chosen}")
        note = {"chosen": chosen, "microseconds": micro}
        return {**note, "failed": failures} if failures else note, runs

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
