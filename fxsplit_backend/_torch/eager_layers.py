"""Sees the layers that a call runs outside every graph."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from fxsplit_backend._torch.frames import pass_over_with_callees
from fxsplit_backend.errors import FxsplitError

#: torch's functions that a layer's work goes through.
_LAYERS = re.compile(
    r"(bi)?linear|matmul|(add|b)?mm|einsum|embedding(_bag)?|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?"
    r"|conv(_transpose)?\dd|\w*attention|_transformer_encoder_layer_fwd"
)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_OWN = (_TORCH, _PACKAGE)
#: Below a frame of these, Dynamo is tracing or a graph is running.
_INSIDE = (
    f"{_TORCH}_dynamo{os.sep}convert_frame.py",
    f"{_TORCH}_functorch{os.sep}",
    f"{_PACKAGE}runtime{os.sep}",
)


@contextlib.contextmanager
def forbidding_eager_layers() -> Iterator[None]:
    """Raises as the block ends. It slows tracing down, and sees nothing beside a profiler."""
    found: dict[str, None] = {}

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _LAYERS.fullmatch(function.__name__) and _is_torchs(function):
            stack: list[FrameType] = [frame]
            while stack[-1].f_back is not None:
                stack.append(stack[-1].f_back)
            files = [each.f_code.co_filename for each in stack]
            if not any(file.startswith(_INSIDE) for file in files):
                own = next(f for f in stack if not f.f_code.co_filename.startswith(_NOT_OWN))
                name = os.path.basename(own.f_code.co_filename)
                found[f"{function.__name__} at {name}:{own.f_lineno}"] = None

    if sys.getprofile() is not None:
        yield
        return
    pass_over_with_callees(watch)
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
    if found:
        lines = "".join(f"\n  {place}" for place in found)
        raise FxsplitError(
            f"require_full is set, but layers run in eager, outside every graph:{lines}"
        )


def _is_torchs(function: Any) -> bool:
    owner = function.__self__
    return isinstance(owner, torch.Tensor) or (function.__module__ or "").startswith("torch")
