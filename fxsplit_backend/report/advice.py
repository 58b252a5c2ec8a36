"""What to change, found by planning again as if each obstacle were gone."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from torch.fx import Node

from fxsplit_backend.graph.modules import pattern_name
from fxsplit_backend.graph.origin import library_of, module_path, source_of
from fxsplit_backend.graph.work import flops
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Plan, Refusal, make_plan
from fxsplit_backend.plan.what_if import WhatIf
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.split import OWN_RULES
from fxsplit_backend.report.words import block_pattern
from fxsplit_backend.target import Abilities, Region, Target

#: A graph is planned again for as many obstacles as make up this many nodes, or for the fewest.
_NODE_BUDGET = 40_000
_FEWEST_PLANS = 3

_NO_LIMIT: dict[str, Any] = {"min_acc_module_size": 1, "max_acc_splits": -1}
_BY_A_TARGET = ("target", "operator_support", "culprit")


class _Obstacle(NamedTuple):
    """`kind` is "operator", a `Cause`, the option to blame, or "library" for all that one calls."""

    kind: str
    subject: str


class _StandIn(Target):
    """Repeats a target's recorded refusals, so that no engine is asked twice."""

    def __init__(self, target: Target, refused: Container[str]) -> None:
        self.name, self.has_own_threads = target.name, target.has_own_threads
        self._refused, self._abilities = refused, target.abilities

    @property
    def abilities(self) -> Abilities:
        return self._abilities

    def refusal(self, node: Node) -> str | None:
        return "as before" if node.name in self._refused else None

    def lower(self, region: Region) -> Callable[..., Any]:
        raise NotImplementedError("a stand-in only plans")


def changes(plan: Plan, options: Options) -> list[Json]:
    """For the likeliest obstacles, alone or together, the plan that there would be without them."""
    if not (blocked := _obstacles(plan)):
        return []
    work = {node: flops(node) for piece in plan.pieces for node in piece.nodes}

    def on_host(a_plan: Plan) -> list[Node]:
        return [node for piece in a_plan.pieces if piece.target is None for node in piece.nodes]

    found, named = [], {node.name: node for node in plan.graph.graph.nodes}
    has_lost = any(refusal.rule in ("slower", "autotune") for refusal in plan.refusals)
    for lifted in _candidates(plan, blocked, work)[: max(_FEWEST_PLANS, _NODE_BUDGET // len(work))]:
        other = _plan_without(lifted, plan, blocked, options)
        moved = set(on_host(plan)).difference(on_host(other))
        # Where pieces have lost to the host by the clock, more of them would lose too.
        may_gain = not has_lost or len(other.pieces) <= len(plan.pieces)
        if (moved and may_gain) or len(other.pieces) < len(plan.pieces):
            own = {r.node: (r, obstacle) for r, obstacle in blocked if obstacle in lifted}
            places = Counter[tuple[str | None, ...]]()
            for refusal, obstacle in own.values():
                node = named[refusal.node]
                places[obstacle.kind, refusal.op, *_place(node)] += work.get(node, 0)
            takers = [_taker(r, plan) for r, obstacle in blocked if obstacle in lifted]
            found.append(
                {
                    "obstacles": [obstacle._asdict() for obstacle in sorted(lifted)],
                    "places": [[*place, weight] for place, weight in places.items()],
                    "taker": next(filter(None, takers), None),
                    "options": _options_without(lifted, options),
                    "pieces_before": len(plan.pieces),
                    "pieces_after": len(other.pieces),
                    "nodes": len(moved),
                    "flops": sum(work.get(node, 0) for node in moved),
                }
            )
    return found


def _place(node: Node) -> tuple[str, str | None, str | None]:
    """In words, and then its line and its library. Only a line of the user's is worth naming."""
    source, path, library = source_of(node), module_path(node), _library(node)
    if source is not None and not source.is_torchs and not library:
        return f"at {source}", str(source), None
    where = f"in the layer {block_pattern(path)}" if path else "in the model"
    return where, str(source) if source else None, library


def _library(node: Node) -> str | None:
    """A line of torch's has no other above it, so it is in a layer that the user has put there."""
    source = source_of(node)
    return None if source is None or source.is_torchs else library_of(source.file)


def _taker(refusal: Refusal, plan: Plan) -> str | None:
    """What has refused the node, if that is the reader's own code."""
    if refusal.rule == "operator_support":
        return refusal.rule
    targets = (t for t in plan.targets if refusal.rule == "target" and t.name == refusal.target)
    codes = filter(None, (getattr(target.refusal, "__code__", None) for target in targets))
    return refusal.target if any(not library_of(code.co_filename) for code in codes) else None


def _options_without(lifted: frozenset[_Obstacle], options: Options) -> Json:
    """To go over those that were given. A class has no place in JSON, so it leaves no option."""
    ops = [op for op in sorted(options.exclude_ops) if ("exclude_ops", op) not in lifted]
    modules = [
        p for p in options.exclude_modules if ("exclude_modules", pattern_name(p)) not in lifted
    ]
    values = {**_NO_LIMIT, "exclude_ops": ops}
    if all(isinstance(pattern, str) for pattern in modules):
        values["exclude_modules"] = modules
    return {kind: values[kind] for kind, _ in sorted(lifted) if kind in values}


def _obstacles(plan: Plan) -> list[tuple[Refusal, _Obstacle]]:
    nodes, what_if = {node.name: node for node in plan.graph.graph.nodes}, WhatIf(plan)
    # A node has one obstacle, however many targets refuse it: the first that can be removed.
    of_node: dict[str, _Obstacle] = {}
    found = []
    for refusal in plan.refusals:
        if refusal.rule in _NO_LIMIT:
            found.append((refusal, _Obstacle(refusal.rule, "")))
        elif refusal.rule in ("exclude_ops", "exclude_modules"):
            subject = refusal.reason.removeprefix(f"{refusal.rule} names ")
            found.append((refusal, _Obstacle(refusal.rule, subject)))
        elif refusal.rule in OWN_RULES and (
            refusal.node not in of_node or of_node[refusal.node].kind == "library"
        ):
            library, cause = _library(nodes[refusal.node]), what_if.cause_of(refusal)
            if cause == "symbolic_sizes" or (cause and not library):
                of_node[refusal.node] = _Obstacle(cause, cause)
            elif library and not _taker(refusal, plan):
                of_node[refusal.node] = _Obstacle("library", library)
            else:
                of_node[refusal.node] = _Obstacle("operator", refusal.op)
    judged = (r for r in plan.refusals if r.rule in _BY_A_TARGET)
    return found + [(refusal, of_node[refusal.node]) for refusal in judged]


def _candidates(
    plan: Plan, blocked: list[tuple[Refusal, _Obstacle]], work: dict[Node, int]
) -> list[frozenset[_Obstacle]]:
    """Each obstacle, and each set of them that shares a piece: by a guess at the gain.

    What lies in a library joins no set, since nobody could follow that advice.
    """
    obstacle_of = {refusal.node: obstacle for refusal, obstacle in blocked}
    total = sum(work.values()) or 1
    guess: dict[frozenset[_Obstacle], float] = Counter()  # type: ignore[assignment]
    for piece in plan.pieces:
        nodes = [node for node in piece.nodes if node.name in obstacle_of]
        for node in nodes:
            guess[frozenset([obstacle_of[node.name]])] += work[node] / total
        each = {obstacle_of[node.name] for node in nodes}
        together = frozenset(o for o in each if o.subject and o.kind != "library")
        for lifted in filter(None, {together, frozenset(each if len(each) == 1 else ())}):
            guess[lifted] += 2 / len(plan.pieces)
    return sorted(guess, key=lambda lifted: (-guess[lifted], sorted(lifted)))


def _plan_without(
    lifted: frozenset[_Obstacle],
    plan: Plan,
    blocked: list[tuple[Refusal, _Obstacle]],
    options: Options,
) -> Plan:
    standing = [r for r, obstacle in blocked if r.rule in OWN_RULES and obstacle not in lifted]
    hosted = {node.name for piece in plan.pieces if piece.target is None for node in piece.nodes}
    # These bar every target, even one that autotuning added and that was never asked.
    barred = {r.node for r in plan.refusals if r.rule in ("autotune", "slower", "guard")}
    barred |= {r.node for r in standing} - {r.node for r, o in blocked if o in lifted}
    barred = barred & hosted | {r.node for r in standing if r.rule == "culprit"}
    targets = [
        _StandIn(t, barred | {r.node for r in standing if r.target == t.name}) for t in plan.targets
    ]
    plain = dataclasses.replace(
        options,
        exclude_ops=frozenset(),
        exclude_modules=(),
        operator_support=None,
        require_full=False,
        on_error="fallback",
        **{kind: _NO_LIMIT[kind] for kind, _ in lifted if kind in _NO_LIMIT},
    )
    return make_plan(plan.graph, targets, plain)
