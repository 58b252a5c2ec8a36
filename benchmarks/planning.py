"""How the time to split a graph grows with its size: `python -m benchmarks.planning`.

Each shape of graph is split at 4,000 and at 40,000 nodes in turn, and the best of three counts.
"""

import argparse
import functools
import operator
import random
import sys
from collections.abc import Callable

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.operator_support import create_op_support

from benchmarks.timing import seconds_of
from fxsplit_backend import split

#: Ten times the nodes may take at most this many times as long.
GOAL = 20
ROUNDS = 3

_OPTIONS = {"operator_support": create_op_support(lambda _, node: node.target != "sin")}


def chain(graph: Graph, x: Node, nodes: int) -> Node:
    """As deep as it is large, with a host node after each 49 others."""
    for index in range(nodes):
        x = graph.call_method("sin" if index % 50 == 49 else "cos", (x,))
    return x


def tangle(graph: Graph, x: Node, nodes: int) -> Node:
    """Each node takes a recent value and any earlier one, so many values cross each cut."""
    rng, values = random.Random(0), [x]
    for _ in range(nodes):
        recent, earlier = rng.choice(values[-8:]), rng.choice(values)
        call = ("sin", (recent,)) if rng.random() < 0.02 else ("minimum", (recent, earlier))
        values.append(graph.call_method(*call))
    return values[-1]


def effects(graph: Graph, x: Node, nodes: int) -> Node:
    """In-place writes, sizes, tuples and scalars, some of which span a host node."""
    for index in range(nodes // 10):
        size = graph.call_method("size", (x, 0))
        scale = graph.call_method("item", (graph.call_method("mean", (x,)),))
        pair = graph.call_function(torch.frexp, (graph.call_method("mul", (x, scale)),))
        y = graph.call_function(operator.getitem, (pair, 0))
        y = graph.call_method("sin" if index % 5 == 0 else "cos", (y,))
        graph.call_method("tanh_", (graph.call_method("view", (y, size)),))
        x = graph.call_method("add", (y, scale))
    return x


def build(shape: Callable[[Graph, Node, int], Node], nodes: int) -> GraphModule:
    graph = Graph()
    graph.output(shape(graph, graph.placeholder("x"), nodes))
    return GraphModule({}, graph)


def split_and_check(module: GraphModule) -> float:
    x, results = torch.linspace(0, 1, 4), []
    seconds = seconds_of(lambda: results.append(split(module, (x,), _OPTIONS)))
    torch.testing.assert_close(results[0].split_module(x), module(x), equal_nan=True)
    return seconds


def main() -> int:
    shapes = {shape.__name__: shape for shape in (chain, tangle, effects)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=4000, help="the smaller size")
    parser.add_argument("--graphs", nargs="+", choices=shapes, default=list(shapes))
    arguments = parser.parse_args()
    sizes = arguments.nodes, 10 * arguments.nodes

    table = Table("graph", *(f"{size:,} nodes" for size in sizes), f"ratio (goal {GOAL})")
    ratios = []
    for name in arguments.graphs:
        runs = [functools.partial(split_and_check, build(shapes[name], size)) for size in sizes]
        rounds = [[run() for run in runs] for _ in track(range(ROUNDS), name, transient=True)]
        small, large = map(min, zip(*rounds, strict=True))
        ratios.append(large / small)
        table.add_row(name, f"{small:.2f} s", f"{large:.2f} s", f"{ratios[-1]:.1f}")
    Console().print(table)
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
