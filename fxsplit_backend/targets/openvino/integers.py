"""What OpenVINO needs in order to run a quantized program on its integer kernels."""

from typing import Any

from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value


def settings_for(program: Program) -> dict[str, Any]:
    values, found = program.values(), dict[str, Any]()
    if group := max(value.attrs.get("group", 0) for value in values):
        found["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = group
    # Its generated kernels would take the residual sums away from the convolutions, which costs
    # a pass in floats. But attention is fast only as one of those kernels.
    sums_bytes = any(v.op == "add" and any(x.op == "quantize" for x in v.inputs) for v in values)
    if sums_bytes and not any(value.op == "attention" for value in values):
        found["SNIPPETS_MODE"] = "DISABLE"
    return found


def round_before_pooling(program: Program) -> None:
    """The result is the same, and the convolution before the pooling can then write bytes."""
    users = program.users()

    def replacement(value: Value) -> Value | None:
        if value.op != "quantize" or value.inputs[1:] or (pool := value.inputs[0]).op != "max_pool":
            return None
        if len(users.get(pool, ())) != 1:
            return None
        rounded = Value("quantize", pool.inputs, FLOAT, pool.inputs[0].shape, **value.attrs)
        return Value("max_pool", [rounded], FLOAT, pool.shape, **pool.attrs)

    program.rewrite(replacement)
