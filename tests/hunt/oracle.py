"""Decides, element by element, whether rounding explains a difference from eager.

An element may differ by a multiple of eager's own distance from float64, plus a multiple of how
far it moves in the noisy runs of `rounding`. It has to be NaN or infinite exactly where eager's
is, unless a noisy run disagrees with eager about that.
"""

import math

import torch

from fxsplit_backend.verify.measures import relative_error
from tests.hunt.rounding import NOISE, TINY, Rounding
from tests.hunt.values import MEASURED

_TIMES_EAGERS_ERROR = 4
_TIMES_THE_NOISE = 2
#: Each run can only allow more, so most calls pass after a few.
_NOISY_RUNS = 24


def difference(program, call, got):
    """The worst element of `got` in words, or None if every element is right."""
    has_lstm = "torch.lstm" in program.source
    # oneDNN's LSTM is one operator, whose steps would get no noise.
    with torch.backends.mkldnn.flags(enabled=not has_lstm, allow_tf32=None):
        return _difference(program, call, got, Rounding(has_gates=has_lstm))


def _difference(program, call, got, rounding):
    with rounding:
        want = program.run(call.inputs)
    kinds = [[(r.dtype, list(r.shape)) for r in results] for results in (got, want)]
    if kinds[0] != kinds[1]:
        return f"got {kinds[0]}, where eager gives {kinds[1]}"
    errors = list(map(_distance, got, want))
    floors = [torch.full_like(error, TINY) for error in errors]
    moves = [torch.zeros_like(error) for error in errors]

    def allowances():
        return [floor + _TIMES_THE_NOISE * move for floor, move in zip(floors, moves, strict=True)]

    for run in range(0 if program.exact else _NOISY_RUNS):
        if _within(errors, allowances()):
            return None
        inputs = [_remeasured(x, rounding) if call.kind in MEASURED else x for x in call.inputs]
        with rounding:
            noisy = program.run(inputs)
        moves = list(map(torch.maximum, moves, map(_distance, noisy, want)))
        if run == _NOISY_RUNS // 4:
            for floor, *pair in zip(floors, _in_float64(program, call), want, strict=True):
                floor += _TIMES_EAGERS_ERROR * _distance(*pair).nan_to_num(posinf=0)
    if _within(errors, allowances()):
        return None
    return _worst(got, want, _in_float64(program, call), errors, allowances())


def _within(errors, allowances):
    return all((error <= allowed).all() for error, allowed in zip(errors, allowances, strict=True))


def _distance(a, b):
    """Infinite where only one is a NaN, or only one is that infinity."""
    a, b = a.double(), b.double()
    distance = (a - b).abs_()
    if not distance.sum().isnan():
        return distance
    same = (a == b) | (a.isnan() & b.isnan())
    return distance.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def _remeasured(x, rounding):
    if not x.is_floating_point():
        return x
    return x.clone().mul_(rounding.noise(x).mul_(2**-22 / NOISE).add_(1))


def _in_float64(program, call):
    def widened(tensors):
        return [t.double() if t.dtype == torch.float32 else t for t in tensors]

    return program.run(widened(call.inputs), widened(program.weights.values()))


def _worst(got, want, precise, errors, allowances):
    pairs = zip(errors, allowances, strict=True)
    excesses = [torch.where(error > allowed, error / allowed, 0) for error, allowed in pairs]
    result = max(range(len(got)), key=lambda i: excesses[i].max() if got[i].numel() else 0)
    excess = excesses[result]
    place = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    mine, eager, wide = (f"{side[result][place].item():.9g}" for side in (got, want, precise))
    return (
        f"result {result} at {list(place)}: got {mine}, eager {eager}, float64 {wide}; "
        f"off by {errors[result][place]:.2g}, allowed {allowances[result][place]:.2g}. "
        f"{int(excess.count_nonzero())} of {excess.numel()} elements are wrong; "
        f"verify's measure is {relative_error(got[result], want[result]):.1e}"
    )
