"""Writes a plan's history in the form of the event tracker of torch's splitter.

The variables, files, event names and TORCH_TRACE artifact are torch's, so that its tools read them.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

from fxsplit_backend._torch.fx import trace_artifact
from fxsplit_backend.graph.values import is_call, is_tensor
from fxsplit_backend.plan import Plan, Refusal

_VARIABLE = "FX_NET_ACC_SPLITTER_TRACKER_"
#: Each level of causes is indented further, so a chain of any length would make a file of any size.
_DEEPEST = 50

#: Rules that judge a node itself, before anything moves.
_INITIAL = ("target", "exclude_ops", "exclude_modules", "operator_support")
_TORCH_NAMES = {
    "non_tensor_input": "user_of_new_cpu_node",
    "non_tensor_output": "non_tensor_output_with_cpu_user",
}


@dataclass(frozen=True)
class _Event:
    node: str
    what: str
    cause: str | None = None

    def __str__(self) -> str:
        return f"{self.node}: {self.what} {self.cause or '#'}"


_Events = dict[str, list[_Event]]


def track(plan: Plan) -> None:
    """Send the events to TORCH_TRACE if it is set, and write the files that the mode asks for."""
    mode = os.environ.get(_VARIABLE + "MODE", "").strip() or "0"
    if mode not in ("0", "1", "2", "3"):
        raise ValueError(f"{_VARIABLE}MODE must be 0, 1, 2 or 3, not {mode!r}")
    trace_artifact(
        "fx_net_acc_splitter_finder_events",
        lambda: {name: list(map(str, events)) for name, events in _events(plan).items()},
    )
    if mode == "0":
        return
    events = _events(plan)
    _write("_all.txt", _listing(events))
    if mode == "2":
        names = os.environ.get(_VARIABLE + "TRACKED_NODES", "").split(",")
        _write("_nodes.txt", _histories(filter(None, map(str.strip, names)), events))
    elif mode == "3":
        _write("_nodes.txt", _histories((n for n in events if len(events[n]) > 1), events))


def _events(plan: Plan) -> _Events:
    on_host = {node.name for piece in plan.pieces if piece.target is None for node in piece.nodes}
    last = {refusal.node: refusal for refusal in plan.refusals if refusal.node in on_host}
    events = {}
    for node in plan.graph.graph.nodes:
        if is_call(node):
            history = _history(node.name, last.get(node.name), _gives_tensor(node))
        else:
            history = [_Event(node.name, "init_cpu|not_callable")]
        events[node.name] = history
    return events


def _gives_tensor(node: Node) -> bool:
    """When a plain graph is cut, its nodes have a type but no traced value."""
    return is_tensor(node) or issubclass(node.meta.get("type", object), torch.Tensor)


def _history(name: str, refusal: Refusal | None, tensor: bool) -> list[_Event]:
    if refusal is not None and refusal.rule in _INITIAL:
        rule = "operator_support" if refusal.rule == "target" else refusal.rule
        spread = [] if tensor else [_Event(name, "new_cpu_node|callable_non_tensor_input")]
        return [_Event(name, f"init_cpu|{rule}"), *spread]
    history = [_Event(name, "init_acc|callable_and_operator_supported")]
    if refusal is not None:
        cause = refusal.cause or ("output" if refusal.rule == "non_tensor_output" else None)
        history += [_Event(name, f"acc_del|{_TORCH_NAMES.get(refusal.rule, refusal.rule)}", cause)]
        if refusal.rule == "non_tensor_input" and not tensor:
            history.append(_Event(name, "new_cpu_node|non_tensor_output"))
    return history


def _listing(events: _Events) -> Iterator[str]:
    for name, history in events.items():
        yield f"Node: {name}:"
        yield from (f"  {event}" for event in history)


def _histories(names: Iterable[str], events: _Events) -> Iterator[str]:
    for name in names:
        yield f"===== Tracking node {name} ====="
        yield from _with_causes(name, events, ())
        yield f"===== End of tracking node {name} ====="


def _with_causes(name: str, events: _Events, effects: tuple[str, ...]) -> Iterator[str]:
    for event in events.get(name, ()):
        yield f"{'| ' * len(effects)}|-{event}"
        if event.cause not in (None, *effects) and len(effects) < _DEEPEST:
            yield from _with_causes(str(event.cause), events, (*effects, name))


def _write(suffix: str, lines: Iterable[str]) -> None:
    path = Path((os.environ.get(_VARIABLE + "DUMP_PATH") or "_fx_net_tracker") + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
