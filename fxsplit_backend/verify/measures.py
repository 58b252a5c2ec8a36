"""Every measure of how far a result is from PyTorch's.

    relative_error    element by element; for `verify`
    precision_error   in two norms; for `tolerance`
    peak_error        in the maximum norm; for `fxsplit bench` and the benchmarks

The scripts in `repro_dir` get the source of `relative_error`, so it uses only torch and `math`.
"""

import math
from typing import Any

import torch

from fxsplit_backend.ir.quantization.survey import MASK, centred


def relative_error(got: Any, want: Any) -> float:
    """The largest |got - want| / (|want| + the root mean square of want).

    Where `want` is all zeros it is the largest difference.
    For integers and booleans it is the share of elements that differ. A different shape, dtype, or
    pattern of NaNs and infinities is an infinite error.
    """
    if not isinstance(want, torch.Tensor):
        return 0.0 if not isinstance(got, torch.Tensor) and same_number(got, want) else math.inf
    if not isinstance(got, torch.Tensor) or signature(got) != signature(want):
        return math.inf
    if want.numel() == 0 or want.is_meta:
        return 0.0
    got, want = (t.detach().to_dense().resolve_conj() for t in (got, want))
    if want.is_complex():
        got, want = torch.view_as_real(got), torch.view_as_real(want)
    # In parts, so that the temporaries are small whatever the result's size.
    order = sorted(range(want.dim()), key=want.stride, reverse=True)
    flat = (t.permute(order).reshape(-1).split(1 << (18 if t.is_cpu else 22)) for t in (got, want))
    parts = list(zip(*flat, strict=True))
    if not want.is_floating_point():
        return sum(int((mine != theirs).sum()) for mine, theirs in parts) / want.numel()
    wide = torch.float32 if want.element_size() < 4 else want.dtype
    mask = 1e30  # Values this large are masks, and say nothing about the scale of the others.
    norm, has_masks = 0.0, False
    for _, theirs in parts:
        size = theirs.to(wide).abs()
        if not (peak := float(size.max())) < mask:
            has_masks, peak = True, float(size.masked_fill_(~(size < mask), 0).max())
        peak = max(peak, torch.finfo(wide).tiny)  # Divided by it, no square overflows.
        norm = math.hypot(norm, peak * float(torch.linalg.vector_norm(size.div_(peak))))
    scale = max(norm / want.numel() ** 0.5, torch.finfo(wide).tiny) if norm else 1.0
    worst = 0.0
    for mine, theirs in ((a.to(wide), b.to(wide)) for a, b in parts):
        errors = (mine - theirs).abs_().div_(theirs.abs().add_(scale))
        if has_masks:
            errors.masked_fill_((mine == theirs) | (mine.isnan() & theirs.isnan()), 0)
        error = float(errors.max())
        worst = math.inf if math.isnan(error) else max(worst, error)
    return worst


def same_number(got: Any, want: Any) -> bool:
    if not isinstance(got, int | float | complex | None):
        return False
    if isinstance(got, float) and isinstance(want, float) and math.isclose(got, want, rel_tol=1e-4):
        return True
    return bool(got == want or (got != got and want != want))


def signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def precision_error(got: torch.Tensor, want: torch.Tensor, *, as_text: bool = False) -> float:
    """The relative difference in the maximum norm or the Euclidean, whichever is larger.

    Logits `as_text` count as softmax sees them, without their rows' means, and in the Euclidean.
    """
    if got.shape != want.shape:
        return math.inf
    got, want = (centred(got), centred(want)) if as_text else (got.to_dense(), want.to_dense())
    if want.is_complex():
        got, want = (torch.view_as_real(tensor.resolve_conj()) for tensor in (got, want))
    if not want.is_floating_point():  # Another index is not a nearby one.
        return 0.0 if torch.equal(got, want) else math.inf
    # Large values that the engine gets right are masks, and would hide any error.
    if not (peak := _peak(want)) < MASK:
        masks = ~(want.abs() < MASK) & torch.isclose(got, want, rtol=1e-3, equal_nan=True)
        got, want = (tensor.masked_fill(masks, 0) for tensor in (got, want))
        peak = _peak(want)
    if not peak:
        return relative_error(got, want)
    wide = torch.promote_types(want.dtype, torch.float32)
    # Divided by the peak, no square overflows or vanishes.
    difference, want = (got.to(wide) - want).div_(peak), want.to(wide) / peak
    ratios = _peak(difference), math.sqrt(difference.square_().sum() / want.square_().sum())
    return math.inf if math.isnan(sum(ratios)) else ratios[1] if as_text else max(ratios)


def _peak(tensor: torch.Tensor) -> float:
    return float(torch.maximum(tensor.amax(), -tensor.amin())) if tensor.numel() else 0.0


def peak_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest difference over the largest finite value of `want`, which has elements."""
    if got.shape != want.shape:
        return math.inf
    wide = torch.complex128 if want.is_complex() else torch.float64
    got, want = (t.to_dense().cpu().to(wide) for t in (got, want))  # Apple's GPUs have no float64.
    same = (got == want) | (got.isnan() & want.isnan())
    difference = torch.where(same, 0, (got - want).abs().nan_to_num(math.inf, math.inf)).max()
    return float(difference) / (float(want.abs().nan_to_num(0, 0).max()) or 1)
