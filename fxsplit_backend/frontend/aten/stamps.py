"""Takes one of each kind of repeated block through AOTAutograd, and stamps out the others.

While AOTAutograd runs Dynamo's graph, the first block of a kind is traced between two marks. A
later one that gets like inputs is a single mark, which afterwards gives way to a copy of the first
one's ATen nodes. That is sound for a block that writes to no input and returns only new memory.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch import fakes, fx
from fxsplit_backend._torch.fakes import Incomparable
from fxsplit_backend._torch.interpreter import MARK, before_each_node, traced_from
from fxsplit_backend.frontend.aten.blocks import Block, repeated_blocks
from fxsplit_backend.graph.values import SYMBOLIC, value_of

_ORIGIN = ("nn_module_stack", "source_fn_stack", "stack_trace", "custom")


Compiler = Callable[[GraphModule, str], Any]


class _CannotStamp(Exception):
    """A block's ATen nodes turn out to depend on more than its inputs, as on an earlier effect."""


def with_like_blocks_once(
    graph: GraphModule, inputs: Sequence[Any], compiler: Compiler, trace: Callable[[Compiler], Any]
) -> Any:
    """As `trace(compiler)`, which has `compiler(aten, kind)` compile each ATen graph of `graph`."""
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
        return trace(compiler)
    stamps = _Stamps(graph)

    def expanding(aten: GraphModule, kind: str) -> Any:
        stamps.expand(aten, kind)
        return compiler(aten, kind)

    with contextlib.suppress(_CannotStamp), before_each_node(graph, stamps.before):
        return trace(expanding)
    return trace(compiler)


@dataclass(eq=False)
class _Template:
    """A block as it is traced. `likes` stand for the tensors among its `results`."""

    block: Block
    key: Hashable
    modes: Hashable
    inputs: list[torch.Tensor]
    contents: list[Any]
    results: Any = None
    likes: Sequence[torch.Tensor] = ()
    #: In the ATen graph: the mark before it, then its nodes and its results.
    start: Any = None
    nodes: Sequence[Node] = ()
    ends: Sequence[Node] = ()


class _Stamps:
    """For one pass of Dynamo's `graph` through AOTAutograd, which runs it more than once."""

    def __init__(self, graph: GraphModule) -> None:
        self._starting = defaultdict[Node, list[Block]](list)
        self._places = {node: place for place, node in enumerate(graph.graph.nodes)}
        for block in repeated_blocks(graph.graph):
            self._starting[block.nodes[0]].append(block)
        #: By each mark's number: the template, and the block that is stamped, if it is no bracket.
        self._marks: list[tuple[_Template, Block | None]] = []
        self._templates: dict[Hashable, _Template | None] = {}
        self._open: list[_Template] = []

    def before(self, node: Node, values: dict[Node, Any]) -> None:
        if not values:
            self._templates, self._open = {}, []
        while self._open and self._places[self._open[-1].block.nodes[-1]] < self._places[node]:
            self._close(self._open.pop(), values)
        for block in self._starting.get(node, ()):
            inputs: list[torch.Tensor] = []
            try:
                given, modes = (
                    fakes.describe([values[n] for n in block.inputs], inputs),
                    fakes.modes(),
                )
            except Incomparable:
                continue
            contents = list(map(fakes.contents_of, inputs))
            key = block.structure, given, modes, *fakes.first_places(contents)
            if inputs and key not in self._templates:
                self._open.append(new := _Template(block, key, modes, inputs, contents))
                self._templates[key] = None
                self._mark(new, None, inputs, ())
            elif template := self._templates.get(key):
                made = iter(self._mark(template, block, inputs, template.likes))
                results = _torch.tree_map_only(torch.Tensor, lambda _: next(made), template.results)  # noqa: B023
                values |= dict.fromkeys(block.nodes) | dict(
                    zip(block.results, results, strict=True)
                )
                return

    def _close(self, template: _Template, values: dict[Node, Any]) -> None:
        results, tensors = [values[node] for node in template.block.results], list[torch.Tensor]()
        try:
            fakes.describe(results, tensors)
            is_pure = fakes.modes() == template.modes
        except Incomparable:
            return
        now = map(fakes.contents_of, template.inputs)
        is_pure &= all(a is b for a, b in zip(now, template.contents, strict=True))
        new = set(map(fakes.memory_of, tensors)).difference(map(fakes.memory_of, template.inputs))
        if is_pure and len(new) == len(tensors) > 0:
            template.results, template.likes = results, self._mark(template, None, (), tensors)
            self._templates[template.key] = template

    def _mark(self, template: _Template, block: Block | None, inputs: Any, likes: Any) -> Any:
        self._marks.append((template, block))
        return MARK(len(self._marks) - 1, list(inputs), list(likes))

    def expand(self, aten: GraphModule, kind: str) -> None:
        """Replaces the marks in the graph that AOTAutograd has made."""
        graph, by_name = aten.graph, {node.name: node for node in self._places}
        marks = [node for node in graph.nodes if node.target is MARK]
        if not marks:
            return
        if kind != "inference":  # The graph itself turns gradients on.
            raise _CannotStamp
        origins: Any = {node: by_name.get(traced_from(node)) for node in graph.nodes}
        stamped = {template for template, block in self._marks if block}
        for mark in marks:
            number, inputs, likes = _arguments(mark)
            template, block = self._marks[number]
            if block is not None:
                likes = _stamp(graph, template, block, mark, origins)
            elif inputs:
                template.start = mark
            elif template in stamped:
                template.nodes, template.ends = _between(template.start, mark), likes
            for item in list(mark.users):
                item.replace_all_uses_with(likes[item.args[1]])
                graph.erase_node(item)
        for mark in marks:
            graph.erase_node(mark)
        graph.eliminate_dead_code()
        aten.recompile()


def _arguments(mark: Any) -> tuple[int, Any, Any]:
    return mark.args


def _between(start: Node, end: Node) -> list[Node]:
    """The nodes to copy. Sizes are the same for each copy, so those are shared."""
    following = itertools.accumulate(itertools.repeat(0), lambda n, _: n.next, initial=start)
    nodes = itertools.takewhile(lambda node: node is not end, following)
    found = [node for node in nodes if node.target is not MARK]
    known = {*_arguments(start)[1], *found}
    for node in found:
        others = [] if _is_a_size(node) else set(node.all_input_nodes) - known
        reads_data = torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
        if reads_data or node.meta.get("unbacked_bindings") or not all(map(_is_a_size, others)):
            raise _CannotStamp
    return [node for node in found if not _is_a_size(node)]


def _is_a_size(node: Node) -> bool:
    return isinstance(value_of(node), (*SYMBOLIC, int))


def _stamp(
    graph: Graph, template: _Template, block: Block, mark: Node, origins: dict[Node, Node]
) -> list[Node]:
    """Copies the template's nodes in front of the mark, and returns the copy's results."""
    copies = dict(zip(_arguments(template.start)[1], _arguments(mark)[1], strict=True))
    twins = dict(zip(template.block.nodes, block.nodes, strict=True))
    with graph.inserting_before(mark):
        for node in template.nodes:
            copy = copies[node] = fx.copy_node(graph, node, lambda n: copies.get(n, n))
            if twin := twins.get(origins.get(node)):  # type: ignore[arg-type]
                origins[copy] = twin
                copy.meta |= {key: twin.meta[key] for key in _ORIGIN if key in twin.meta}
    return [copies[end] for end in template.ends]
