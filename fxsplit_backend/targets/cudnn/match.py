"""Finds the patterns of a graph in one pass, and the reason for each node that is in none."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import (
    SYMBOLIC,
    is_call,
    is_tensor,
    is_view,
    tensors_of,
    value_of,
)
from fxsplit_backend.targets.cudnn.composites import composite_around
from fxsplit_backend.targets.cudnn.heads import HEADS
from fxsplit_backend.targets.cudnn.pattern import Action, Link, Pattern, Unfit, sizes
from fxsplit_backend.targets.cudnn.tails import BATCH_NORMS, DTYPES, RESHAPES, TAILS, tail

#: A tail ends here, so that a long pointwise chain does not become one huge kernel to compile.
_MAX_LINKS = 12

#: A way to add a node to a pattern, and the input of the node to try it with.
_Attempt = tuple[Callable[[Node, Node], None], Node]


def refusals(
    graph: Graph, io_dtype: torch.dtype | None, declines: Callable[[Pattern], str | None]
) -> dict[str, str]:
    """By node name. A pattern for which `declines` has a reason loses links until it has none."""
    found = Matches(graph, io_dtype)
    reasons, accepted = found.reasons, set[Node]()
    for pattern in found.patterns:
        links = list(pattern.links)
        while links and (reason := declines(Pattern(tuple(links)))):
            reasons.update(dict.fromkeys(links.pop().nodes, reason))
        accepted.update(node for link in links for node in link.nodes)
    attended = {p.result for p in found.patterns if p.head.kind == "sdpa"} & accepted
    accepted.update(copy for result in attended for copy in _copies_of_views(result))
    refused = {}
    for node in reversed(graph.nodes):
        if node in accepted or not is_call(node) or isinstance(value_of(node), SYMBOLIC):
            continue
        if not is_view(node):
            refused[node.name] = reasons.get(node, "no cuDNN pattern has this operator")
        elif accepted.isdisjoint(node.users):
            refused[node.name] = "it is a view that no cuDNN pattern reads"
        else:
            accepted.add(node)  # Else it would cut the patterns on its two sides apart.
    return refused


def _copies_of_views(node: Node) -> list[Node]:
    """After attention, these join the heads. On a GPU they are mostly absent, and cost no cut."""
    copies = [user for user in node.users if user.target is torch.ops.aten.clone.default]
    return copies + [
        copy for view in filter(is_view, node.users) for copy in _copies_of_views(view)
    ]


class Matches:
    """`cut`: the graph is a piece. Its layouts have been judged, and a tail may have no head."""

    def __init__(self, graph: Graph, io_dtype: torch.dtype | None, *, cut: bool = False) -> None:
        self.reasons: dict[Node, str] = {}
        self._io_dtype, self._cut = io_dtype, cut
        self._channels_last = _channels_last_nodes(graph)
        self._by_result: dict[Node, Pattern] = {}
        self._taken: set[Node] = set()
        for node in graph.nodes:
            parts = composite_around(node)
            if parts is not None and self._taken.isdisjoint(parts[0]):
                self._start_composite(*parts)
        for node in graph.nodes:
            if node not in self._taken:
                try:
                    self._visit(node)
                except Unfit as unfit:
                    self.reasons[node] = str(unfit)
        self.patterns = sorted(self._by_result.values(), key=lambda pattern: pattern.result)

    def _start_composite(self, nodes: tuple[Node, ...], action: Callable[[], Action]) -> None:
        try:
            self._start(Link(nodes, (action(),)))
        except Unfit as unfit:
            self.reasons.update(dict.fromkeys(nodes, str(unfit)))
            self._taken.update(nodes)

    def _visit(self, node: Node) -> None:
        if node.target in HEADS:
            self._start(HEADS[node.target](node))
        elif node.target in TAILS:
            # Of two branches that meet, the later one goes on: the other's result is ready by then.
            ends = sorted((n for n in node.all_input_nodes if n in self._by_result), reverse=True)
            attempts: list[_Attempt] = [(self._extend, end) for end in ends]
            if node.target in BATCH_NORMS or (self._cut and _computes(node)):
                attempts += [(self._start_pointwise, n) for n in node.all_input_nodes]
            _first_that_fits(node, attempts)

    def _start(self, link: Link) -> None:
        head = link.actions[0]
        operands = [operand for operand in head.operands if isinstance(operand, Node)]
        dtype = value_of(link.nodes[-1]).dtype
        if dtype not in DTYPES:
            raise Unfit(f"cuDNN's fused engines do not compute in {dtype}")
        if head.kind == "sdpa" and (self._io_dtype or dtype) == torch.float32:
            raise Unfit("cuDNN's attention needs float16 or bfloat16")
        if any(0 in sizes(node) for node in (*operands, link.nodes[-1])):
            raise Unfit("cuDNN takes no empty tensor")
        channels_last = self._cut or not self._channels_last.isdisjoint(link.nodes[0].args[:2])
        if head.kind == "conv_fprop" and not channels_last:
            raise Unfit(_NOT_CHANNELS_LAST)
        self._record(Pattern((link,)))

    def _start_pointwise(self, node: Node, source: Node) -> None:
        if not is_tensor(source):
            raise Unfit("it has no tensor to start from")
        link = tail(node, source)
        channels_last = source in self._channels_last
        if node.target in BATCH_NORMS and not channels_last and not self._cut:
            raise Unfit(_NOT_CHANNELS_LAST)
        start = Action.of("start", source, channels_last=channels_last)
        self._start(Link(link.nodes, (start, *link.actions)))

    def _extend(self, node: Node, end: Node) -> None:
        pattern = self._by_result[end]
        head = pattern.head
        channels_last = head.kind == "conv_fprop" or dict(head.attributes).get("channels_last")
        if len(end.users) > 1:
            raise Unfit("the result of the pattern before it is needed elsewhere too")
        if len(pattern.links) >= _MAX_LINKS:
            raise Unfit(f"the pattern before it already has {_MAX_LINKS} operators")
        if node.target in RESHAPES and (channels_last or head.kind == "sdpa"):
            raise Unfit("the pattern's result is not laid out in rows")
        if node.target in BATCH_NORMS and not channels_last and len(sizes(end)) != 2:
            raise Unfit(_NOT_CHANNELS_LAST)
        longer = Pattern((*pattern.links, tail(node, end)))
        del self._by_result[end]
        self._record(longer)

    def _record(self, pattern: Pattern) -> None:
        self._by_result[pattern.result] = pattern
        self._taken.update(pattern.links[-1].nodes)


_NOT_CHANNELS_LAST = (
    "cuDNN fuses it for channels-last tensors only: use model.to(memory_format=torch.channels_last)"
)


def _computes(node: Node) -> bool:
    return not is_view(node) and node.target is not torch.ops.aten.clone.default


def _first_that_fits(node: Node, attempts: Sequence[_Attempt]) -> None:
    failures = []
    for attempt, source in attempts:
        try:
            return attempt(node, source)
        except Unfit as unfit:
            failures.append(str(unfit))
    failures.append(
        "it follows no convolution, matrix product, normalisation or attention on cuDNN"
    )
    raise Unfit(failures[0])


def _channels_last_nodes(graph: Graph) -> set[Node]:
    """On meta tensors a convolution's result loses the layout that it keeps on a GPU."""
    found: set[Node] = set()
    for node in graph.nodes:
        tensor = next(iter(tensors_of(node)), None)
        if tensor is None or tensor.layout != torch.strided or tensor.dim() not in (4, 5):
            continue
        sample, channel, *_, column = map(_torch.hint, tensor.stride())
        keeps_layout = not is_view(node) and "memory_format" not in node.kwargs
        if (channel == 1 and column >= _torch.hint(tensor.shape[1]) and sample > 1) or (
            tensor.is_meta and keeps_layout and not found.isdisjoint(node.all_input_nodes)
        ):
            found.add(node)
    return found
