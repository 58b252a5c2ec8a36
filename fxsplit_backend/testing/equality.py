"""What it means for a compiled run to equal an eager one."""

from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.testing.run import Observation, Raised, Run

TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 1e-2}
_WIDE = (torch.float64, torch.complex128)
_WIDE_TOLERANCE = 1e-9


def assert_runs_equal(got: Run, want: Run, tolerance: float) -> None:
    """Values at the time and at the end, dtypes, strides, errors, and what shares memory."""
    tolerance = max(tolerance, want.tolerance)
    for mine, eager in zip(got.observations, want.observations, strict=False):
        _assert_equal(mine.then, eager.then, tolerance, eager.label)
    _require(len(got.observations) == len(want.observations), "the number of results differs")
    pairs = list(zip(got.observations, want.observations, strict=True))
    for mine, eager in pairs:
        _assert_equal(mine.live, eager.live, tolerance, f"{eager.label}, after the later calls")
        has, wanted = _traits(mine.live), _traits(eager.live)
        _require(has == wanted, f"{eager.label} has {has}; in eager, {wanted}")
    for (label, ours), theirs in zip(_sharing(got).items(), _sharing(want).values(), strict=True):
        _require(ours == theirs, f"{label[1]} is in the memory of {ours}; in eager, of {theirs}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _assert_equal(got: Any, want: Any, tolerance: float, label: str) -> None:
    if isinstance(want, Raised) or isinstance(got, Raised):
        _require(
            isinstance(got, Raised) and isinstance(want, Raised) and got == want,
            f"{label} is {got!r}; in eager, {want!r}",
        )
        return
    _require(type(got) is type(want), f"{label} is a {type(got)}; in eager, a {type(want)}")
    if isinstance(want, torch.Tensor):
        got, want = (t.detach().as_subclass(torch.Tensor) for t in (got, want))
        if not (want.is_floating_point() or want.is_complex()):
            tolerance = 0.0
        elif want.dtype in _WIDE:
            tolerance = _WIDE_TOLERANCE
        tolerance = max(tolerance, TOLERANCES.get(want.dtype, 0.0))
    elif not isinstance(want, float):
        _require(got == want, f"{label} is {got!r}; in eager, {want!r}")
        return
    torch.testing.assert_close(
        got,
        want,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda detail: f"{label} differs from eager's: {detail}",
    )


def _traits(value: Any) -> dict[str, Any] | None:
    """The stride of a dimension of size 1 means nothing, and nor does any of an empty tensor."""
    if not _holds_memory(value):
        return None
    strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    return {"strides": strides, "requires_grad": value.requires_grad}


def _holds_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel() > 0


def _sharing(run: Run) -> dict[tuple[int, str], str]:
    """For each tensor, the first that was seen in its storage."""
    owners: dict[int, Observation] = {}
    sharing = {}
    for number, seen in enumerate(run.observations):
        if _holds_memory(tensor := seen.live):
            start = _torch.address(tensor) - tensor.storage_offset() * tensor.element_size()
            sharing[number, seen.label] = owners.setdefault(start, seen).label
    return sharing
