"""Keeps OpenVINO from fusing arithmetic onto the end of attention.

Its fused kernel misreads an operand with one value for each row when the head size is a multiple
of its block, which differs by CPU, and crashes on a `where` behind a transposition. It fuses
nothing across a change of rank, so such an operation is done with one more axis.
"""

from fxsplit_backend.targets.ir import shapes
from fxsplit_backend.targets.ir.program import Program
from fxsplit_backend.targets.ir.value import Value

#: Any other operation works element by element, and can be fused.
_BORDERS = shapes.MOVING - {"reshape", "permute"} | {"dim", "scatter", "cumsum", "normalize"}
_BORDERS |= {"sum", "mean", "prod", "amax", "amin", "largest", "log_softmax"}
_BORDERS |= {"conv", "conv_transpose", "max_pool", "avg_pool"}


def fence_attention(program: Program) -> None:
    """Attention may also be written out, as a product with what a softmax has made."""
    scores: set[Value] = set()
    attended: set[Value] = set()

    def replacement(value: Value) -> Value | None:
        if value.op == "softmax":
            scores.add(value)
        elif value.op == "attention" or (value.op == "matmul" and scores & set(value.inputs)):
            attended.add(value)
        elif value.op != "matmul" and value.op not in _BORDERS:
            if scores & set(value.inputs):
                scores.add(value)
            parted = value.op == "reshape" and value.rank != value.inputs[0].rank
            if attended & set(value.inputs) and not parted:
                if value.op not in shapes.MOVING and sum(map(_varies, value.inputs)) > 1:
                    return _fenced(value)
                attended.add(value)
        return None

    program.rewrite(replacement)


def _varies(x: Value) -> bool:
    return any(size != 1 for size in x.shape)


def _fenced(value: Value) -> Value:
    inputs = [shapes.unsqueeze(x, -2) if x.rank > 1 else x for x in value.inputs]
    shape = [*value.shape[:-1], 1, value.shape[-1]]
    return shapes.reshape(Value(value.op, inputs, value.kind, shape, **value.attrs), value.shape)
