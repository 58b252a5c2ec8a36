"""What tracing a model without its weights takes."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram

from fxsplit_backend._torch import mutates

__all__ = ["FakeTensorMode", "functional_export"]

_aten = torch.ops.aten
_REGIONS = ("wrap_with_autocast", "wrap_with_set_grad_enabled")


def functional_export(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> ExportedProgram:
    """An inference graph with no in-place operator and no autocast or grad-mode region."""
    hooks = _restoring_buffer_hooks()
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


def _restoring_buffer_hooks() -> contextlib.AbstractContextManager[Any]:
    """Up to torch 2.12, a failed export leaves behind a hook that breaks Dynamo's later graphs."""
    return mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks)
