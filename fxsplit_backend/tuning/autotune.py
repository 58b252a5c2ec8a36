"""Chooses a piece's target by timing the candidates and the host, and stores the choice."""

import importlib.metadata
import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend.files.cache import Cache, key_of
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.graph.values import acts_on_the_world, is_opaque, tensors_of, unpacked_from
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.plan.support import ask
from fxsplit_backend.progress import Wait
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import ENTRY_POINT_GROUP, target_named
from fxsplit_backend.targets.threads import engine_threads
from fxsplit_backend.tuning.timer import MARGIN, timed

#: By the names that reports show. The planned target is the first, and None is the host.
Candidates = Mapping[str, Target | None]
#: As in the report and the cache: "chosen", "microseconds" by name, and any that "failed".
Timings = dict[str, Any]

_FORMAT = 2
_ROUNDS = 7
_BURST_SECONDS = 0.02


def can_be_timed(piece: Piece) -> bool:
    """Timing runs a piece many times, which must not show."""
    return not any(is_opaque(node) or acts_on_the_world(node) for node in piece.nodes)


def targets_to_time(captured: CapturedGraph, planned: Sequence[Target]) -> tuple[Target, ...]:
    """The user's targets, or with "auto" every installed one that serves inference on the CPU."""
    if not captured.options.autotune:
        return ()
    on_cpu = all(t.is_cpu for node in captured.graph.graph.nodes for t in tensors_of(node))
    if captured.options.targets != "auto" or captured.kind != "inference" or not on_cpu:
        return tuple(planned)
    found = {target.name: target for target in planned}
    vendors = sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP).names)
    for name in ("openvino", "onnxruntime", "inductor", *vendors):
        try:
            found.setdefault(name, target_named(name))
        except ImportError:
            continue
    return tuple(found.values())


def candidates_for(piece: Piece, targets: Sequence[Target], *, with_host: bool) -> Candidates:
    """Those of `targets` that accept all of the piece."""
    assert piece.target is not None
    found: dict[str, Target | None] = {}
    nodes = [node for node in piece.nodes if unpacked_from(node) is None]
    for target in dict.fromkeys([piece.target, *targets]):
        if target is piece.target or all(ask(target, node) is None for node in nodes):
            namesakes = sum(name.partition(" #")[0] == target.name for name in found)
            found[f"{target.name} #{namesakes + 1}" if namesakes else target.name] = target
    return {**found, "host": None} if with_host else found


def choose(
    piece: Piece,
    names: Iterable[str],
    prepare: Callable[[str], Callable[[], object] | str],
    wait: Wait,
) -> Timings:
    """`prepare` gives a call of a candidate to time, or the reason why it cannot serve."""
    assert piece.target is not None
    planned = piece.target.name
    calls: dict[str, Callable[[], object]] = {}
    failures: dict[str, str] = {}
    for name in names:
        wait.doing = f"compiling {piece.name} for {name}"
        if isinstance(call := prepare(name), str):
            failures[name] = call
        else:
            calls[name] = call
    wait.doing = f"timing {piece.name}"
    rounds = [{name: _burst(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    seconds = {name: statistics.median(r[name] for r in rounds) for name in calls}
    chosen = min(seconds, key=lambda name: seconds[name] * (1 if name == planned else MARGIN))
    micro = {name: round(value * 1e6, 1) for name, value in seconds.items()}
    listed = ", ".join(f"{name} {value / 1e3:.3f} ms" for name, value in micro.items())
    wait.remarks.append(f"For {piece.name}, autotuning chose {chosen} ({listed})")
    wait.remarks += [f"It left out {name}, because {why}" for name, why in failures.items()]
    return {"chosen": chosen, "microseconds": micro} | ({"failed": failures} if failures else {})


def _burst(call: Callable[[], object]) -> float:
    """The first call is left out: it shares the cores with the last candidate's threads."""
    call()
    times: list[float] = []
    while sum(times) < _BURST_SECONDS:
        times.append(timed(call)[1])
    return statistics.median(times)


def refusals_for(piece: Piece, timings: Timings) -> tuple[Refusal, ...]:
    """Why the piece's nodes leave their planned target, if they do."""
    assert piece.target is not None
    times, chosen = timings["microseconds"], timings["chosen"]
    if chosen == piece.target.name:
        return ()
    own = times[piece.target.name]
    reason = f"autotuning chose {chosen} for its piece, at {times[chosen]} µs against {own} µs"
    return tuple(Refusal.of(node, piece.target, "autotune", reason) for node in piece.nodes)


def storage_key(
    module: GraphModule, args: Sequence[Any], candidates: Candidates, options: Options, is_cut: bool
) -> str:
    """Users' stored results are found by this, so its parts and their order must stay."""
    given = [(a.shape, a.stride(), a.dtype) if torch.is_tensor(a) else a for a in args]
    engines = [(name, type(t), t and t.describe()) for name, t in candidates.items()]
    settings = options.precision, options.tolerance, options.freeze_weights, options.on_error
    context = torch.__version__, engine_threads(), is_cut
    return key_of(["tuning", module.code, given, engines, settings, context])


def load(cache: Cache | None, key: str) -> Timings | None:
    stored = None if cache is None else cache.get(key)
    if stored is None:
        return None
    timings = json.loads(stored.tobytes())
    return {**timings, "stored": True} if timings.pop("format") == _FORMAT else None


def store(cache: Cache | None, key: str, timings: Timings) -> None:
    if cache is not None:
        cache.put(key, lambda path: path.write_text(json.dumps({"format": _FORMAT, **timings})))
