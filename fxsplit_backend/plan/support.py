"""Gives each node to the first target that accepts it, unless an option keeps it on the host."""

from collections.abc import Sequence

from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch import fx
from fxsplit_backend.graph.modules import Modules, module_matches, modules_around, pattern_name
from fxsplit_backend.graph.origin import source_function
from fxsplit_backend.graph.sizes import find_sizes, reads_shape, through_sizes
from fxsplit_backend.graph.values import (
    OPERATORS,
    is_call,
    is_opaque,
    op_name,
    unpacked_from,
)
from fxsplit_backend.options import Options
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.data import Refusal, Rule
from fxsplit_backend.plan.order import reshapes_in_place
from fxsplit_backend.target import Target


def assign(
    graph: GraphModule, targets: Sequence[Target], options: Options, culprits: Sequence[Refusal]
) -> Assignment:
    modules = dict(graph.named_modules(remove_duplicate=False))
    guilty = {refusal.node: refusal for refusal in culprits}
    keep_off_cuts = options.move_non_tensor_nodes_on_boundary or not options.allow_non_tensor
    recompute = keep_off_cuts and not reshapes_in_place(graph.graph)

    def may_recompute(node: Node) -> bool:
        return (
            recompute
            and all(user.op != "output" for user in node.users)
            and _excluded(node, options, modules) is None
            and all(ask(target, node) is None for target in targets)
        )

    assignment = Assignment(graph, find_sizes(graph.graph, may_recompute))
    inner_sizes = _sizes_of_results(graph, assignment.sizes)
    for node in graph.graph.nodes:
        if not is_call(node) or node in assignment.sizes or fx.checks_inputs(node):
            continue
        assignment.target_of[node] = None
        if node.name in guilty:
            assignment.refuse(node, guilty[node.name])
        elif excluded := _excluded(node, options, modules):
            for target in targets:
                assignment.refuse(node, Refusal.of(node, target, *excluded))
        else:
            assignment.target_of[node] = _first_to_accept(node, targets, assignment, inner_sizes)
    return assignment


def _first_to_accept(
    node: Node, targets: Sequence[Target], assignment: Assignment, inner_sizes: set[Node]
) -> Target | None:
    producer = unpacked_from(node)
    if producer in assignment.target_of:
        # The boundary rules send it to the host, if that is where its tuple is made.
        return assignment.target_of[producer] or targets[0]
    for target in targets:
        reason = ask(target, node) or _size_refusal(node, target, inner_sizes)
        if reason is None:
            return target
        assignment.refuse(node, Refusal.of(node, target, "target", reason))
    return None


def ask(target: Target, node: Node) -> str | None:
    try:
        reason = target.refusal(node)
    except Exception as error:
        return f"asking the target raised {type(error).__name__}: {error}"
    if reason is not None and not (isinstance(reason, str) and reason):
        raise TypeError(
            f"{type(target).__name__}.refusal must return a reason or None, not {reason!r}"
        )
    return reason


def _sizes_of_results(graph: GraphModule, sizes: set[Node]) -> set[Node]:
    """Sizes that are read off a computed tensor, and so cannot be worked out before a piece."""
    found: set[Node] = set()
    for node in graph.graph.nodes:
        if node in sizes:
            sources = node.all_input_nodes
            if (reads_shape(node) and is_call(sources[0])) or not found.isdisjoint(sources):
                found.add(node)
    return found


def _size_refusal(node: Node, target: Target, inner_sizes: set[Node]) -> str | None:
    for size in through_sizes(node, inner_sizes):
        if size in inner_sizes and (reason := ask(target, size)):
            return f"it needs a size from {op_name(size)}: {reason}"
    return None


def _excluded(node: Node, options: Options, modules: Modules) -> tuple[Rule, str] | None:
    if options.exclude_ops and (name := _excluded_operator(node, options.exclude_ops)):
        return "exclude_ops", f"exclude_ops names {name}"
    for pattern in options.exclude_modules:
        if any(module_matches(pattern, *module) for module in modules_around(node, modules)):
            return "exclude_modules", f"exclude_modules names {pattern_name(pattern)}"
    support = options.operator_support
    if support is not None and not support.is_node_supported(modules, node):
        return "operator_support", "operator_support does not support it"
    return None


def _excluded_operator(node: Node, excluded: frozenset[str]) -> str | None:
    """Also matches operators such as aten.linear, which tracing replaces by their parts."""
    name = op_name(node)
    names = [name, name.rpartition(".")[0], _torch.operator_name(node.target)]
    for seen in sorted(node.meta.get(OPERATORS, ())):
        names += [seen, seen.rpartition(".")[0]]
    function = source_function(node)
    if node.op == "call_module":  # The class LayerNorm stands for aten.layer_norm.
        known = {other.replace("_", ""): other for other in sorted(excluded, reverse=True)}
        names += [known.get(f"aten.{name.lower()}{overload}") for overload in ("", ".default")]
    elif function is None and not isinstance(node.target, _torch.OpOverload):
        function = name.rpartition(".")[2]
    if function is not None and not is_opaque(node):
        names += [f"aten.{function}", f"aten.{function}.default"]
    return next((name for name in names if name in excluded), None)
