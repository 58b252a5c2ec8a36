"""The words in capitals that patterns use. A size or an axis is one of the pattern's `x`.

PICK(a, b)       one of its arguments           N, C, L, D    the sizes of axes 0, 1, -2 and -1
AXIS, EPS        the same throughout a pattern  SHAPE         all the sizes
W(*sizes)        a weight                       ALONG(axis)   a weight that varies along one axis
FULL(number)     a weight with that one value   ONES(*sizes)  a weight of ones
BYTES(*sizes)    a uint8 weight                 ORDER(size)   a weight that is a permutation
OTHER()          a value of the same shape      SOME(last=D)  a weight or input that broadcasts
IDS(n, *sizes)   an input of indices below n    MASK(last)    a boolean input that broadcasts
"""

import ast
import math

import torch

from tests.hunt.builder import Invalid, is_fixed

_SIZES = {"N": 0, "C": 1, "L": -2, "D": -1}


def choose(b, pattern):
    """The pattern's syntax tree, with PICK, AXIS and EPS settled."""
    rank = len(b.shape)
    numbers = {
        "AXIS": b.pick(-1, -1, rank - 1, b.random.randrange(rank), b.random.randrange(rank)),
        "EPS": b.pick(1e-5, 1e-5, 1e-6, 1e-12, 1e-3, 0.1),
    }

    class Chooser(ast.NodeTransformer):
        def visit_Name(self, node):
            return ast.Constant(numbers[node.id]) if node.id in numbers else node

        def visit_UnaryOp(self, node):
            is_number = isinstance(node.op, ast.USub) and isinstance(node.operand, ast.Constant)
            return ast.Constant(-node.operand.value) if is_number else self.generic_visit(node)

        def visit_Call(self, node):
            is_pick = getattr(node.func, "id", None) == "PICK"
            return self.visit(b.pick(*node.args)) if is_pick else self.generic_visit(node)

    return Chooser().visit(ast.parse(pattern))


def is_macro(node):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in _MACROS


def expand(b, tree):
    """The lines of source. The builder gets the weights and inputs that they use."""
    shape = b.shape
    sizes = {name: shape[axis] for name, axis in _SIZES.items() if -len(shape) <= axis < len(shape)}

    class Expander(ast.NodeTransformer):
        def visit_Name(self, node):
            if node.id not in _SIZES:
                return node
            if node.id not in sizes:
                raise Invalid
            size = sizes[node.id]
            return parse(str(size) if is_fixed(size) else f"x.shape[{_SIZES[node.id]}]")

        def visit_Call(self, node):
            if not is_macro(node):
                return self.generic_visit(node)
            try:
                args = eval(f"[{', '.join(map(ast.unparse, node.args))}]", sizes | {"SHAPE": shape})
                return parse(_MACROS[node.func.id](b, *args))
            except (NameError, TypeError, IndexError, RuntimeError):  # No such size, or it varies.
                raise Invalid from None

    *steps, last = (ast.unparse(step) for step in Expander().visit(tree).body)
    return "\n".join([*steps, f"x = {last}"])


def parse(expression):
    return ast.parse(expression, mode="eval").body


def _weight(b, *sizes):
    depth = math.prod(sizes[1:]) if len(sizes) > 2 else sizes[0] if len(sizes) == 2 else 1
    if not is_fixed(*sizes) or math.prod(sizes) > 1 << 18:
        raise Invalid
    return b.normal(*sizes, scale=max(depth, 1) ** -0.5)


def _along(b, axis):
    rank = len(b.shape)
    return b.normal(*[1] * b.pick(0, 0, axis % rank), b.shape[axis], *[1] * (~axis % rank))


def _broadcasting(b, last):
    shape = [*b.shape[:-1], last or b.shape[-1]]
    shape = [size if b.chance(0.5) else 1 for size in shape]
    while shape and shape[0] == 1 and b.chance(0.5):
        shape = shape[1:]
    return shape


def _some(b, last=None):
    shape = _broadcasting(b, last)
    return b.normal(*shape) if is_fixed(*shape) and b.chance(0.6) else b.input(shape, torch.randn)


def _full(b, number, varied=False):
    """With `varied`, it may have more axes than `x`, many elements, and one that differs."""
    shape = b.pick([], [], [1], [1] * len(b.shape))
    if varied:
        shape = b.pick([1], [1] * (len(b.shape) + 1), *[_broadcasting(b, None)] * 3)
    weight = torch.full(shape, float(number))
    if varied and weight.numel() > 1 and b.chance(0.5):
        weight.view(-1)[-1] += 0.5
    return b.weight(weight)


_MACROS = {
    "W": _weight,
    "ALONG": _along,
    "FULL": _full,
    "SOME": _some,
    "ONES": lambda b, *sizes: b.weight(torch.ones(sizes)),
    "BYTES": lambda b, *sizes: b.weight(torch.randint(256, sizes, dtype=torch.uint8)),
    "ORDER": lambda b, size: b.weight(torch.randperm(size)),
    "OTHER": lambda b: b.alike() if b.chance(0.3) else b.input(b.shape),
    "IDS": lambda b, count, *sizes: b.input(sizes, lambda shape: torch.randint(count, shape)),
    "MASK": lambda b, last: b.input(_broadcasting(b, last), lambda shape: torch.rand(shape) < 0.4),
}
