"""Hands the plain data to NVIDIA's frontend. Nothing here needs a device."""

import functools
from typing import Any

import torch

from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.targets.cudnn.graph import OpGraph

INSTALL = "pip install nvidia-cudnn-frontend==1.23.0"
_OLDEST = 91200


@functools.cache
def load() -> Any:
    """The `cudnn` module. Raises FxsplitError if it is missing, or its library is too old."""
    try:
        import cudnn

        version = cudnn.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        raise FxsplitError(
            f"the cudnn target needs nvidia-cudnn-frontend and the cuDNN library ({INSTALL}), "
            f"which did not load: {error}"
        ) from error
    check_version(version)
    return cudnn


def check_version(version: int) -> None:
    if version < _OLDEST:
        raise FxsplitError(
            f"the cudnn target needs cuDNN {_dotted(_OLDEST)} or newer, and this process has "
            f"{_dotted(version)}. torch brings its own cuDNN, so install a newer torch."
        )


def _dotted(version: int) -> str:
    major, rest = divmod(version, 10000 if version >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def operation_graph(graph: OpGraph, **where: Any) -> Any:
    """The frontend's graph, validated and built. `where` is a `handle`, or else an `sm_version`."""
    cudnn = load()
    types = {
        torch.float16: cudnn.data_type.HALF,
        torch.bfloat16: cudnn.data_type.BFLOAT16,
        torch.float32: cudnn.data_type.FLOAT,
    }
    built = cudnn.pygraph(
        name="fxsplit",
        io_data_type=types[graph.output.dtype],
        intermediate_data_type=types[graph.dtypes.intermediate],
        compute_data_type=types[graph.dtypes.compute],
        **where,
    )
    tensors = {
        tensor.uid: built.tensor(
            name=f"input_{tensor.uid}",
            dim=tensor.dim,
            stride=tensor.stride,
            data_type=types[tensor.dtype],
            is_pass_by_value=tensor.value is not None,
            uid=tensor.uid,
        )
        for tensor in (*graph.inputs, *graph.numbers)
    }
    inference = {"norm_forward_phase": cudnn.norm_forward_phase.INFERENCE}
    fixed = {"layernorm": inference, "rmsnorm": inference, "sdpa": {"generate_stats": False}}
    for operation in graph.operations:
        output = operation.output
        made = getattr(built, operation.kind)(
            name=f"{operation.kind}_{output.uid}",
            **{name: tensors[tensor.uid] for name, tensor in operation.inputs},
            **dict(operation.attributes),
            **fixed.get(operation.kind, {}),
        )
        made = made[0] if isinstance(made, list) else made  # The rest are training's statistics.
        made.set_uid(output.uid).set_dim(output.dim).set_stride(output.stride)
        made.set_output(output is graph.output).set_data_type(types[output.dtype])
        tensors[output.uid] = made
    built.validate()
    built.build_operation_graph()
    return built
