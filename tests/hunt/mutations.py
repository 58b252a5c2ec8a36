"""Changes one detail of a pattern's syntax tree, so that it only looks like what an engine fuses.

A mutation returns a node to stand for the given one, or None if it does not apply to it.
"""

import ast
import copy

from tests.hunt.macros import is_macro, parse

#: The name that a mutation gives to an intermediate value, which the program then returns too.
EXPOSED = "inner"

_SIBLINGS = (
    *(("sum", "mean", "amax"), ("amax", "amin"), ("maximum", "minimum"), ("sqrt", "rsqrt", "abs")),
    *(("sigmoid", "tanh", "erf"), ("softmax", "log_softmax"), ("relu", "abs"), ("exp", "expm1")),
    *(("cat", "stack"), ("silu", "gelu", "mish"), ("log", "log1p"), ("round", "floor")),
)
_OPERATORS = {ast.Add: (ast.Sub, ast.Mult), ast.Sub: (ast.Add,), ast.Mult: (ast.Div, ast.Add)}
_OPERATORS[ast.Div] = (ast.Mult,)
_TAKE_NUMBERS = ("clamp", "pow", "leaky_relu", "softplus", "where", "masked_fill")


def mutate(b, tree):
    """In place. Returns the name of the mutation, or None if none applies."""
    places = list(_places(tree))
    for mutation in b.random.sample(_MUTATIONS, len(_MUTATIONS)):
        for parent, node, put in b.random.sample(places, len(places)):
            if (changed := mutation(b, parent, node)) is not None:
                put(changed)
                return mutation.__name__.strip("_").replace("_", " ")
    return None


def _places(parent):
    """Each expression, with its parent and a function that replaces it."""
    for field, value in ast.iter_fields(parent):
        for index, node in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(node, ast.AST) or field == "targets":
                continue

            def put(new, field=field, value=value, index=index):
                if isinstance(value, list):
                    value[index] = new
                else:
                    setattr(parent, field, new)

            yield parent, node, put
            if not is_macro(node) or node.func.id == "FULL":
                yield from _places(node)


def _is_number(node):
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _is_operand(parent, node):
    """A number that is computed with, unlike an axis or a size."""
    if not _is_number(node):
        return False
    if isinstance(parent, ast.BinOp):
        names = {getattr(side, "id", "") for side in (parent.left, parent.right)}
        return not any(name.isupper() for name in names)
    takes_numbers = getattr(getattr(parent, "func", None), "attr", None) in _TAKE_NUMBERS
    return takes_numbers or is_macro(parent) or isinstance(node.value, float)


def _constant_slightly_off(b, parent, node):
    if _is_operand(parent, node):
        error = b.pick(1e-2, 1e-3, 3e-4, 9e-5, -9e-5, -1e-3)
        return ast.Constant(node.value * (1 + error) if node.value else error)


def _another_constant(b, parent, node):
    if _is_operand(parent, node):
        return parse(
            repr(b.pick(-node.value, -node.value, 0.0, 1.0, node.value * 2, node.value + 1))
        )


def _constant_of_another_shape(b, parent, node):
    if _is_operand(parent, node) and isinstance(parent, ast.BinOp):
        return parse(f"FULL({node.value}, True)")
    if is_macro(node) and node.func.id == "FULL":
        return parse(f"FULL({ast.unparse(node.args[0])}, True)")


def _another_broadcast(b, parent, node):
    if is_macro(node) and node.func.id in ("ALONG", "OTHER", "SOME"):
        return parse(
            b.pick("SOME()", f"ALONG({b.pick(0, 1, -1, -2)})", "FULL(-2, True)", "OTHER()")
        )


def _another_axis(b, parent, node):
    if _is_number(node) and not _is_operand(parent, node) and not isinstance(parent, ast.BinOp):
        return ast.Constant(b.pick(*(n for n in (0, 1, 2, 3, -1, -2) if n != node.value)))


def _another_flag(b, parent, node):
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        return ast.Constant(not node.value)


def _swapped_operands(b, parent, node):
    if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Pow | ast.FloorDiv):
        return ast.BinOp(node.right, node.op, node.left)


def _swapped_arguments(b, parent, node):
    field = "elts" if isinstance(node, ast.List | ast.Tuple) else "args"
    if len(items := list(getattr(node, field, []))) > 1 and not is_macro(node):
        i, j = b.random.sample(range(len(items)), 2)
        items[i], items[j] = items[j], items[i]
        setattr(node := copy.copy(node), field, items)
        return node


def _another_operator(b, parent, node):
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return ast.BinOp(node.left, b.pick(*_OPERATORS[type(node.op)])(), node.right)
    if isinstance(node, ast.UnaryOp):
        return node.operand
    for names in _SIBLINGS if isinstance(node, ast.Attribute) else ():
        if node.attr in names:
            return ast.Attribute(node.value, b.pick(*(n for n in names if n != node.attr)))


def _another_source(b, parent, node):
    if isinstance(node, ast.Name) and len(node.id) == 1 and node.id.islower():
        return parse(b.pick("OTHER()", "OTHER()", "x", f"{node.id}.flip(-1)", f"{node.id}.mT"))


def _intermediate_used_twice(b, parent, node):
    is_step = isinstance(node, ast.BinOp | ast.Call) and not is_macro(node)
    if is_step and isinstance(parent, ast.BinOp | ast.Attribute | ast.Assign):
        return ast.NamedExpr(ast.Name(EXPOSED), node)


_MUTATIONS = (
    *(_constant_slightly_off, _another_constant, _constant_of_another_shape, _another_broadcast),
    *(_another_axis, _another_flag, _swapped_operands, _swapped_arguments, _another_operator),
    *(_another_source, _intermediate_used_twice),
)
