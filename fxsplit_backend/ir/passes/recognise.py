"""Finds the activations, norms and attention that a model writes out, and makes each one operation.

The engines would find them too, along with whatever looks like them, so their own matching is kept
off. Ours checks every axis, operand and constant. Each form is a row of `_FORMS`.
"""

import math
from collections.abc import Callable

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.rules.layers import LONGEST_ROW
from fxsplit_backend.ir.value import FLOAT, Value, constant, elementwise, in_order, number_of

#: No form has a product of more factors and multiplications.
_MOST_STEPS = 24


def recognise(program: Program) -> None:
    users = program.users()
    shared = {value for value in users if len(users[value]) > 1}

    def fused(value: Value) -> Value | None:
        forms = _FORMS.get(value.op, ()) if value.kind is FLOAT else ()
        for form in forms:
            if (found := form(value, shared)) is not None and found.shape == value.shape:
                if value in shared:
                    shared.add(found)
                found.origins = _origins(value, found)
                return found
        return None

    program.rewrite(fused)


def _origins(value: Value, fused: Value) -> tuple[str, ...]:
    """The nodes of the form that ends in `value`, back to the operands of `fused`.

    A form may take an operand in another view than the model did, so what it views ends it too.
    """
    viewed = [x.inputs[0] for x in fused.inputs if x.op in ("reshape", "permute")]
    operands = {*fused.inputs, *viewed}

    def is_in_form(x: Value) -> bool:
        return x.kind is FLOAT and bool(x.inputs) and x not in operands

    return tuple(dict.fromkeys(name for x in in_order([value], is_in_form) for name in x.origins))


def _is(number: float | None, wanted: float) -> bool:
    """To float32's last digit or two, since models write these out to eight places or so."""
    return number is not None and math.isclose(number, wanted, rel_tol=2e-7)


def _factors(
    product: Value, shared: set[Value], whole: Value | None = None
) -> tuple[float, list[Value]]:
    """A product as a number and its other factors.

    `whole` is not taken apart, and nor is a factor that is used elsewhere.
    """
    number, factors, pending, steps = 1.0, [], [product], 0
    while pending:
        value, steps = pending.pop(), steps + 1
        is_own = value is product or value not in shared
        is_open = is_own and value is not whole and steps <= _MOST_STEPS
        if (known := number_of(value)) is not None:
            number *= known
        elif value.op == "mul" and is_open:
            pending += value.inputs
        elif value.op == "div" and is_open and (divisor := number_of(value.inputs[1])):
            number /= divisor
            pending.append(value.inputs[0])
        else:
            factors.append(value)
    return number, factors


def _orders(pair: tuple[Value, ...] | list[Value]) -> list[tuple[Value, Value]]:
    return [(pair[0], pair[1]), (pair[1], pair[0])] if len(pair) == 2 else []


def _plus_number(value: Value) -> tuple[Value, float | None]:
    for x, other in _orders(value.inputs) if value.op == "add" else ():
        if (number := number_of(other)) is not None:
            return x, number
    return value, None


def _monomial(value: Value, x: Value, shared: set[Value]) -> tuple[float, int, list[Value]]:
    """A product as a number, a power of `x`, and its other factors."""
    number, factors = (1.0, [x]) if value is x else _factors(value, shared, x)
    return number, factors.count(x), [factor for factor in factors if factor is not x]


def _powers(value: Value, x: Value, shared: set[Value]) -> dict[int, float]:
    """The coefficients of a multiple of a power of `x`, or of one times a sum of two. Else none."""
    number, power, others = _monomial(value, x, shared)
    if not others:
        return {power: number}
    if len(others) > 1 or others[0].op != "add":
        return {}
    terms = [_monomial(term, x, shared) for term in others[0].inputs]
    powers = {power + n: number * factor for factor, n, rest in terms if not rest}
    return powers if len(powers) == 2 else {}


#: x / 2 * (1 + f(p(x))), by f: the operation, and the coefficients of p.
_GELUS = {
    "erf": ("gelu", {1: math.sqrt(1 / 2)}),
    "tanh": ("gelu_tanh", {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}),
}


def _gelu(value: Value, shared: set[Value]) -> Value | None:
    half, factors = _factors(value, shared)
    for x, other in _orders(factors) if half == 0.5 else ():
        curve, one = _plus_number(other)
        if one == 1 and curve.op in _GELUS:
            op, wanted = _GELUS[curve.op]
            powers = _powers(curve.inputs[0], x, shared)
            if powers.keys() == wanted.keys() and all(_is(powers[n], wanted[n]) for n in wanted):
                return elementwise(op, x)
    return None


def _silu(value: Value, shared: set[Value]) -> Value | None:
    """x * sigmoid(slope * x)."""
    for x, gate in _orders(value.inputs):
        if gate.op == "sigmoid" and gate not in shared:
            powers = _powers(gate.inputs[0], x, shared)
            if powers.keys() == {1} and 1e-3 < powers[1] < 1e3:
                return Value("silu", [x], FLOAT, x.shape, slope=powers[1])
    return None


def _averaged(mean: Value) -> Value | None:
    """What `mean` averages, if that is each row, and the result still has the rows' axis."""
    x = mean.inputs[0] if mean.op == "mean" and mean.attrs["keep"] else None
    return x if x is not None and mean.attrs["axes"] == (x.rank - 1,) else None


def _norm(value: Value, shared: set[Value]) -> Value | None:
    """x / sqrt(mean(x * x) + eps), which is a layer norm where x is y - mean(y)."""
    ratios = [value.inputs] if value.op == "div" else []
    for x, inverse in _orders(value.inputs) if value.op == "mul" else ():
        if inverse.op == "div" and number_of(inverse.inputs[0]) == 1:
            ratios.append((x, inverse.inputs[1]))
    for x, root in ratios:
        mean, eps = _plus_number(root.inputs[0]) if root.op == "sqrt" else (root, None)
        squares = _averaged(mean)
        if squares is None or eps is None or eps <= 0 or squares.op != "mul":
            continue
        if squares.inputs == (x, x) and 1 < (x.fixed_sizes[-1] or 0) <= LONGEST_ROW:
            centred = x.op == "sub" and _averaged(x.inputs[1]) is x.inputs[0]
            op, source = ("normalize", x.inputs[0]) if centred else ("rms_norm", x)
            return Value(op, [source], FLOAT, x.shape, axes=(x.rank - 1,), eps=eps)
    return None


def _affine(value: Value, shared: set[Value]) -> Value | None:
    """A norm takes in the weight that follows it, and a layer norm then the bias."""
    takers = {"mul": (("normalize", 1), ("rms_norm", 1)), "add": (("normalize", 2),)}[value.op]
    for norm, row in _orders(value.inputs):
        has_room = (norm.op, len(norm.inputs)) in takers and norm not in shared
        if has_room and row.op == "constant" and row.shape == norm.shape[-1:]:
            return Value(norm.op, [*norm.inputs, row], FLOAT, norm.shape, **norm.attrs)
    return None


def _attention(value: Value, shared: set[Value]) -> Value | None:
    """softmax(q @ k * scale + mask) @ v, on [batch, head, position, feature]."""
    softmax, v = value.inputs
    if softmax.op != "softmax" or softmax.attrs["axis"] != 3 or softmax in shared:
        return None
    scores = softmax.inputs[0]
    for scaled, *mask in _orders(scores.inputs) if scores.op == "add" else [(scores,)]:
        scale, (product, *others) = _factors(scaled, shared) if scaled.inputs else (0, [scaled])
        if others or product.op != "matmul" or not shared.isdisjoint((scores, scaled, product)):
            continue
        q, k = product.inputs
        same_heads = all(x.rank == 4 and x.shape[:2] == scores.shape[:2] for x in (q, k, v))
        if same_heads and product.shape == scores.shape and 1e-8 < scale < 1e8:
            masks = [shapes.reshape(m, (1,) * (4 - m.rank) + m.shape) for m in mask]
            inputs = [q, shapes.transpose(k), v, constant(scale), *masks]
            return Value("attention", inputs, FLOAT, value.shape)
    return None


#: By the operation that ends them. Each is also told which values have several users.
_FORMS: dict[str, tuple[Callable[[Value, set[Value]], Value | None], ...]] = {
    "mul": (_gelu, _silu, _norm, _affine),
    "div": (_gelu, _norm),
    "add": (_affine,),
    "matmul": (_attention,),
}
