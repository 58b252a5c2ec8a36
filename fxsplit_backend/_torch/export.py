"""What tracing a model without its weights takes."""

import warnings
from collections.abc import Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram

from fxsplit_backend._torch import mutates
from fxsplit_backend._torch.state import restoring_buffer_hooks

__all__ = ["FakeTensorMode", "functional_export"]

_aten = torch.ops.aten
_REGIONS = ("wrap_with_autocast", "wrap_with_set_grad_enabled")


def functional_export(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> ExportedProgram:
    """An inference graph with no in-place operator and no autocast or grad-mode region."""
    hooks = restoring_buffer_hooks()
    with hooks, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of it.
        warnings.filterwarnings("ignore", ".*_flat_weights", UserWarning)  # Every RNN gives it.
        program = torch.export.export(module, tuple(inputs), strict=False)
        for node in program.graph.find_nodes(op="call_function", target=_aten.detach_.default):
            node.target = (
                _aten.detach.default
            )  # It follows each `torch.tensor`, and writes nothing.
        targets = {node.target for node in program.graph.nodes}
        # The second trace takes longer than the first, and most models do not need it.
        if any(mutates(t) or getattr(t, "__name__", "") in _REGIONS for t in targets):
            program = program.run_decompositions({})
    return program
