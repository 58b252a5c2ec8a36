"""What to change, found by planning again as if each obstacle were gone."""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from fxsplit_backend.graph.modules import pattern_name
from fxsplit_backend.graph.origin import module_path, source_of
from fxsplit_backend.graph.work import flops
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Plan, Refusal, make_plan
from fxsplit_backend.report import breaks
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.split import OWN_RULES
from fxsplit_backend.report.words import block_pattern, count_of, listed, percent
from fxsplit_backend.target import Abilities, Region, Target

#: A graph is planned again for as many obstacles as make up this many nodes, or for the fewest.
_NODE_BUDGET = 40_000
_FEWEST_PLANS = 3

_NO_LIMIT: dict[str, Any] = {"min_acc_module_size": 1, "max_acc_splits": -1}
_BY_A_TARGET = ("target", "operator_support", "culprit")


class _Obstacle(NamedTuple):
    """`kind` is "operator", or the option to blame."""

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
    blocked = [(r, obstacle) for r in plan.refusals if (obstacle := _obstacle(r))]
    if not blocked:
        return []
    work = {node: flops(node) for piece in plan.pieces for node in piece.nodes}

    def on_host(a_plan: Plan) -> list[Node]:
        return [node for piece in a_plan.pieces if piece.target is None for node in piece.nodes]

    found, named = [], {node.name: node for node in work}
    for lifted in _candidates(plan, blocked, work)[: max(_FEWEST_PLANS, _NODE_BUDGET // len(work))]:
        other = _plan_without(lifted, plan, blocked, options)
        moved = set(on_host(plan)).difference(on_host(other))
        if moved or len(other.pieces) < len(plan.pieces):
            own = [r for r, obstacle in blocked if obstacle in lifted]
            sources = (r.source for r in own if r.source)
            found.append(
                {
                    "obstacles": [obstacle._asdict() for obstacle in sorted(lifted)],
                    "sources": list(dict.fromkeys(sources)),
                    "places": [_place(named[r.node]) for r in own if r.rule in _BY_A_TARGET],
                    "options": _options_without(lifted, options),
                    "pieces_before": len(plan.pieces),
                    "pieces_after": len(other.pieces),
                    "nodes": len(moved),
                    "flops": sum(work.get(node, 0) for node in moved),
                }
            )
    return found


def _place(node: Node) -> str:
    """Where its user can change it: a line, unless that is torch's own, or else a layer."""
    source, path = source_of(node), module_path(node)
    if source is not None and not source.is_torchs:
        return f"at {source}"
    return f"in the layer {block_pattern(path)}" if path else "in the model"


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


def _obstacle(refusal: Refusal) -> _Obstacle | None:
    if refusal.rule in _NO_LIMIT:
        return _Obstacle(refusal.rule, "")
    if refusal.rule in ("exclude_ops", "exclude_modules"):
        return _Obstacle(refusal.rule, refusal.reason.removeprefix(f"{refusal.rule} names "))
    return _Obstacle("operator", refusal.op) if refusal.rule in OWN_RULES else None


def _candidates(
    plan: Plan, blocked: list[tuple[Refusal, _Obstacle]], work: dict[Node, int]
) -> list[frozenset[_Obstacle]]:
    """Each obstacle, and each set of them that shares a piece: by a guess at the gain."""
    obstacle_of = {refusal.node: obstacle for refusal, obstacle in blocked}
    total = sum(work.values()) or 1
    guess: dict[frozenset[_Obstacle], float] = Counter()  # type: ignore[assignment]
    for piece in plan.pieces:
        nodes = [node for node in piece.nodes if node.name in obstacle_of]
        for node in nodes:
            guess[frozenset([obstacle_of[node.name]])] += work[node] / total
        together = frozenset(obstacle_of[n.name] for n in nodes if obstacle_of[n.name].subject)
        if together:
            guess[together] += 2 / len(plan.pieces)
    return sorted(guess, key=lambda lifted: -guess[lifted])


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


def ranked(graphs: Sequence[Json], changes_by_graph: Sequence[Sequence[Json]]) -> list[Json]:
    """Advice for all the graphs. Its `gain` is the share of their pieces that it would remove,
    plus the share of their FLOPs that it would take off the host; a graph counts once a call."""
    calls = [max(graph["calls"], 1) for graph in graphs]
    all_pieces = sum(n * len(g["pieces"]) for n, g in zip(calls, graphs, strict=True))
    all_flops = sum(n * p["flops"] for n, g in zip(calls, graphs, strict=True) for p in g["pieces"])
    merged: dict[str, Json] = {}
    for index, graph in enumerate(graphs):
        for change in (*changes_by_graph[index], *_without_break(graph)):
            sums = ("pieces_before", "pieces_after", "nodes", "flops_share", "gain")
            blank = {"obstacles": change["obstacles"], "graphs": [], "sources": [], "places": []}
            blank |= {"options": change["options"], "remedy": change.get("remedy")}
            item = merged.setdefault(str(change["obstacles"]), blank | dict.fromkeys(sums, 0))
            share = calls[index] * change["flops"] / (all_flops or 1)
            saved = calls[index] * (change["pieces_before"] - change["pieces_after"])
            gain = share + saved / max(all_pieces, all_pieces - saved)
            change = {**change, "flops_share": share, "gain": gain}
            item.update({key: item[key] + change[key] for key in sums})
            item["graphs"].append(index)
            for key in ("sources", "places"):
                item[key] = list(dict.fromkeys(item[key] + change[key]))
    best = sorted(merged.values(), key=lambda item: (-item["gain"], len(item["obstacles"])))
    return [{"text": _sentence(item), **item} for item in best if item["gain"] >= 0]


def _without_break(graph: Json) -> list[Json]:
    """An acc piece that a break ends could go on into the next graph."""
    ending = graph["graph_break"]
    if not ending or not graph["pieces"] or graph["pieces"][-1]["target"] is None:
        return []
    obstacle = _Obstacle("graph_break", ending["source"] or "an unknown line")
    change = {"sources": [], "pieces_before": 2, "pieces_after": 1, "nodes": 0, "flops": 0}
    change |= {"places": [], "options": {}, "remedy": breaks.remedy(ending)}
    return [{"obstacles": [obstacle._asdict()], **change}]


def _sentence(item: Json) -> str:
    subjects: dict[str, list[str]] = {}
    for obstacle in item["obstacles"]:
        subjects.setdefault(obstacle["kind"], []).append(obstacle["subject"])
    places, remedy = item.pop("places"), item.pop("remedy")
    if "graph_break" in subjects:
        where = subjects["graph_break"][0]
        action = f"At {where}, {remedy}" if remedy else f"Remove the graph break at {where}"
        return f"{action}: that would let a piece go on past that line."
    actions = [f"pass the options {json.dumps(item['options'])}"] if item["options"] else []
    if "exclude_modules" in subjects and "exclude_modules" not in item["options"]:
        actions.append(f"take {listed(subjects['exclude_modules'])} out of exclude_modules")
    if "operator" in subjects:
        actions.append(
            f"write {listed(subjects['operator'])} {listed(places, 2)} with other operators"
        )
    action = " and ".join(actions)
    before, after = item["pieces_before"], item["pieces_after"]
    effects = [f"join {before:,} pieces into {after:,}"] if after < before else []
    if item["nodes"] and (not effects or item["flops_share"] >= 0.01):
        moved = f"{count_of(item['nodes'], 'node')} ({percent(item['flops_share'])} of the FLOPs)"
        cost = f", but make {after} pieces of {before}" if after > before else ""
        effects.append(f"take {moved} off the host{cost}")
    return f"{action[0].upper()}{action[1:]}: that would {' and '.join(effects)}."
