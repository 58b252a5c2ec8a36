"""Values for which engines are known to differ from PyTorch without saying so.

The first call of each is harmless, so no check of a first call could find the fault. A target may
compute the later ones rightly, decline them, or refuse the operator.
"""

from collections.abc import Callable
from math import inf, nan
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxsplit_backend.testing.run import Run, Scenario, Scenarios

#: Eager returns a result for these...
scenarios = Scenarios()
#: ...and raises for these.
errors = Scenarios()


def _calls(
    function: Callable[..., Any], harmless: Any, *hostile: Any, dtype: torch.dtype | None = None
) -> Scenario:
    """Each call is the data of one tensor, or a tuple of the data of several."""

    def scenario(run: Run) -> None:
        def tensors(call: Any) -> list[Tensor]:
            arguments = call if isinstance(call, tuple) else (call,)
            return [torch.tensor(data, dtype=dtype, device=run.device) for data in arguments]

        compiled = run.compile(function)
        compiled(*tensors(harmless))
        for call in hostile:
            compiled.hostile(*tensors(call))
        compiled(*tensors(harmless))

    return scenario


def _table(x: Tensor) -> Tensor:
    return torch.arange(12.0, device=x.device).view(4, 3)


_SMALL = [1, 2, 3, 4]
#: Past 2^31, between 2^24 and 2^31, products past 2^31, and past 2^53.
_LARGE = (
    [3_000_000_000, -3_000_000_000, 2**31, 5],
    [2**24 + 1, 2**24 + 3, 2**30 + 1, -(2**24) - 1],
    [70_000, 2**30, -(2**30), 46_341],
    [2**53 + 1, 2**53 + 3, -(2**53) - 1, 1],
    [-7, 7, -1, 0],
)
_ON_INTEGERS: dict[str, Callable[[Tensor], Any]] = {
    "times_three": lambda x: x * 3,
    "intermediate": lambda x: (x * 100_000 + 1) > x,
    "square": lambda x: (x % 100_000) ** 2,
    "floor_division": lambda x: x // 2,
    "truncating_division": lambda x: torch.div(x, -3, rounding_mode="trunc"),
    "remainder": lambda x: (x % 7, x % -7, x.fmod(7)),
    "sum": lambda x: x.sum(),
    "cumsum": lambda x: x.cumsum(0),
    "amax": lambda x: (x.amax(), x.amin(), x.argmax()),
    "comparison": lambda x: (x == 2**24, x > 2**24, x[:2] < x[1:3]),
    "clamp": lambda x: (x.clamp(min=2), x.abs(), torch.maximum(x, -x)),
    "copy": lambda x: torch.cat([x, x.flip(0)]),
    "to_float": lambda x: x.float() / 3,
    "to_int32": lambda x: x.int(),
    "shift": lambda x: (x << 8, x >> 1, x & 0xFFFF),
}
scenarios.update({f"int64_{n}": _calls(f, _SMALL, *_LARGE) for n, f in _ON_INTEGERS.items()})

_FINITE = [[0.5, -1.0, 2.0, 0.25], [1.5, 3.0, -2.0, 1.0]]
_NOT_FINITE = (
    [[nan, -1.0, 2.0, 0.25], [1.5, 3.0, -2.0, 1.0]],
    [[0.5, -1.0, 2.0, 0.25], [1.5, 3.0, -2.0, nan]],
    [[inf, -1.0, 2.0, 0.25], [1.5, -inf, -2.0, 1.0]],
    [[-inf, -inf, -inf, -inf], [1.5, 3.0, -2.0, 1.0]],
    [[200.0, -200.0, 1e4, -1e4], [0.0, 90.0, -90.0, 1e-20]],
)
_ON_FLOATS: dict[str, Callable[[Tensor], Any]] = {
    "relu": torch.relu,
    "relu_of_a_nan_made_inside": lambda x: torch.relu((x + 3).log()),
    "relu_after_matmul": lambda x: torch.relu(x @ (_table(x) + 1)),
    "clamp": lambda x: (x.clamp(-1, 1), x.clamp(min=0), functional.relu6(x)),
    "maximum": lambda x: (torch.maximum(x[0], x[1]), torch.minimum(x[0], x[1])),
    "amax": lambda x: (x.amax(1), x.amin(1), x.max()),
    "max_with_index": lambda x: (*x.max(1), x.argmin(1)),
    "max_pool": lambda x: functional.max_pool2d(x[None, None], 2),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "sigmoid_and_tanh": lambda x: (x.sigmoid(), x.tanh()),
    "softplus": functional.softplus,
    "comparison": lambda x: (x != x, x >= 0, x <= 0, x.isinf(), x.bool()),
    "times_zero": lambda x: (x * 0, x - x),
    "where": lambda x: torch.where(x > 0, x, 0.0),
}
scenarios.update({f"nan_{n}": _calls(f, _FINITE, *_NOT_FINITE) for n, f in _ON_FLOATS.items()})

_TIES = ([[1.0, 3.0, 3.0, 1.0], [2.0] * 4], [[0.0, -0.0, 0.0, -1.0], [5.0, 1.0, 1.0, 5.0]])
_ON_TIES: dict[str, Callable[[Tensor], Any]] = {
    "max": lambda x: (*x.max(1), *x.min(1)),
    "argmax": lambda x: (x.argmax(1), x.argmin(1), x.argmax()),
    "topk": lambda x: tuple(x.topk(2)),
    "sort": lambda x: (*x.sort(), *x.sort(descending=True, stable=True)),
}
scenarios.update({f"ties_in_{n}": _calls(f, _FINITE, *_TIES) for n, f in _ON_TIES.items()})

scenarios["float_floor_division"] = _calls(
    lambda x, y: (x // y, x % y, x.fmod(y)),
    ([5.0, 7.0, 9.0, 1.0], [2.0, 2.0, 4.0, 3.0]),
    ([-7.0, 7.0, 1.0, 6.0], [2.0, -2.0, 0.1, 0.2]),
    ([1e10, 1.0, -1.0, 0.0], [3.0, 0.0, inf, 0.0]),
)
scenarios["float_to_int64"] = _calls(
    lambda x: x.long() + 1, [1.0, 2.0, 3.0], [-1.7, 2.7, -0.5], [3e9, -3e9, 2.0**40]
)
scenarios["rounding_of_halves"] = _calls(torch.round, [0.2, 1.7, 3.1], [0.5, 2.5, -1.5])
scenarios["power_of_a_negative"] = _calls(
    lambda x: (x**0.5, x**3, x**-2, x.rsqrt()), [1.0, 2.0], [-2.0, 0.0]
)
scenarios["uint8_wraps"] = _calls(
    lambda x: (x + 100, x * 2, x - 1, (x + 100).float()), [1, 2], [200, 0], dtype=torch.uint8
)
scenarios["int8_wraps"] = _calls(lambda x: (x + 100, -x), [1, 2], [100, -128], dtype=torch.int8)
scenarios["int32_sums_to_int64"] = _calls(
    torch.sum, [1, 2], [2**31 - 1, 2**31 - 1], dtype=torch.int32
)
scenarios["float64_is_not_float32"] = _calls(
    lambda x: (x * 0.1 + 1e-12, x - 1), [0.0, 0.0], [1 + 1e-8, 1e300], dtype=torch.float64
)
scenarios["negative_subscript"] = _calls(lambda i: _table(i)[i] * 2, [0, 3], [-1, -4])
scenarios["ignored_label"] = _calls(
    lambda i: functional.cross_entropy(_table(i), i), [0, 1, 2, 0], [0, -100, 2, 1], [-100] * 4
)


def _attention(mask: Tensor) -> Tensor:
    x = _table(mask).sin()[None, None, :2]
    return functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)


scenarios["attention_row_is_masked"] = _calls(
    _attention, [[True, False], [True, True]], [[False, False], [True, False]]
)
scenarios["attention_row_is_minus_infinity"] = _calls(
    _attention,
    [[0.0, -1.0], [0.0, 0.0]],
    [[-inf, -inf], [0.0, -inf]],
    [[torch.finfo().min] * 2, [0.0, torch.finfo().min]],
)
scenarios["mean_of_nothing"] = _calls(lambda x: (x * 2)[x > 0].mean(), [1.0, 2.0], [-1.0, -2.0])
scenarios["mean_of_an_empty_input"] = _calls(lambda x: (x * 2).mean(1), [[1.0, 2.0]], [[]])


@scenarios.add
def first_call_is_the_hostile_one(run: Run) -> None:
    compiled = run.compile(lambda x: torch.relu(x * 2))
    compiled.hostile(run.randn(4) * nan)
    compiled(run.randn(4))


_LOOKUPS: dict[str, Callable[[Tensor], Any]] = {
    "embedding": lambda i: functional.embedding(i, _table(i)) * 2,
    "embedding_at_a_computed_index": lambda i: functional.embedding(i * 1 + 0, _table(i)) * 2,
    "index_select": lambda i: _table(i).index_select(0, i) * 2,
    "gather": lambda i: _table(i).gather(0, i[None]) * 2,
    "scatter": lambda i: _table(i).scatter(0, i[None], 1.0) * 2,
    "label": lambda i: functional.cross_entropy(_table(i).t()[:2], i),
}
_OUT_OF_RANGE = [0, 4], [-1, 0], [2**32, 1], [-5, 0]
errors.update({name: _calls(f, [0, 3], *_OUT_OF_RANGE) for name, f in _LOOKUPS.items()})
errors["subscript"] = _calls(lambda i: _table(i)[i] * 2, [0, 3], [0, 4], [-5, 0], [2**32, 1])
errors["assignment"] = _calls(lambda i: _table(i).index_put((i,), i[0] * 1.0), [0, 3], [0, 4])
errors["division_by_zero"] = _calls(lambda x, y: x // y + 1, ([4, 6], [2, 3]), ([4, 6], [2, 0]))
errors["remainder_by_zero"] = _calls(lambda x, y: x % y + 1, ([4, 6], [3, 4]), ([4, 6], [0, 4]))


@errors.add
def first_call_raises(run: Run) -> None:
    compiled = run.compile(_LOOKUPS["embedding"])
    compiled.hostile(run.randint(4, 2) + 4)
    compiled(run.randint(4, 2))


@errors.add
def embedding_of_many_tokens(run: Run) -> None:
    """Enough for an engine to use its threads, from which an error is harder to bring back."""
    compiled = run.compile(torch.nn.Sequential(torch.nn.Embedding(9, 64), torch.nn.Tanh()))
    compiled(run.randint(9, 4096))
    compiled.hostile(run.randint(10, 4096))
    compiled(run.randint(9, 4096))
