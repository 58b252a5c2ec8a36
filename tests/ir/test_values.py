"""Values at the edges, which the engines have to compute themselves, with no help from the host."""

import functools
from math import inf, nan

import pytest
import torch
from torch.nn import functional

SIZES = [0.0, 1e-20, 1e-5, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 20, 80, 100, 1e4, 1e10, inf]
FLOATS = torch.tensor([nan, *SIZES, *(-size for size in SIZES)])
PAIRS = torch.cartesian_prod(FLOATS, FLOATS)
INTEGERS = torch.tensor([0, 1, -1, 2, -2, 3, 7, -7, 4095, -4095, 2**24 - 1, 1 - 2**24, 2**24 - 3])


def each(names, namespace=torch):
    functions = {name: getattr(namespace, name) for name in names.split()}
    return lambda *args: {name: function(*args) for name, function in functions.items()}


def test_functions_of_one_float_equal_eager(on_engine):
    names = """abs sqrt exp log sin cos tan asin acos atan sinh cosh tanh erf sigmoid neg sign
        reciprocal rsqrt exp2 expm1 log1p log2 log10 floor ceil trunc round relu isnan isinf
        isfinite logical_not"""
    on_engine(each(names)).serves(FLOATS)


def test_activations_equal_eager(on_engine):
    names = "silu hardswish hardsigmoid softplus elu relu6 leaky_relu hardtanh mish logsigmoid"
    on_engine(each(names, functional)).serves(FLOATS)


def test_gelu_equals_eager_short_of_infinity(on_engine):
    gelus = on_engine(lambda x: (functional.gelu(x), functional.gelu(x, approximate="tanh")))
    gelus.serves(FLOATS[~FLOATS.isinf()])


def test_constants_do_not_simplify_a_nan_away(on_engine):
    def program(x):
        powers = [x**exponent for exponent in (2, 3, 0.5, -0.5, -1, 0, 1.5)]
        return x * 0, x - x, x / x, x.clamp(min=0), x.clamp(max=1), x.bool(), x - inf, powers

    on_engine(program).serves(FLOATS)


def test_functions_of_two_floats_equal_eager(on_engine):
    on_engine(each("add sub mul div pow maximum minimum fmax eq ne lt ge")).serves(*PAIRS.t())


@pytest.mark.parametrize("copies", [1, 20], ids=["short rows", "vectorized rows"])
def test_reductions_keep_nans_and_break_ties_as_eager_does(on_engine, copies):
    reductions = each("amax amin argmax argmin softmax log_softmax logsumexp")
    program = on_engine(lambda x: (reductions(x, 1), functional.max_pool1d(x, 2)))
    program.serves(PAIRS.repeat(1, copies))


def test_integer_division_rounds_as_in_eager(on_engine):
    def program(a, b):
        rounded = torch.div(a, b, rounding_mode="trunc")
        return rounded, a // 2, each("floor_divide remainder fmod maximum eq lt")(a, b)

    small = INTEGERS[INTEGERS.abs() < 5000]
    on_engine(program).serves(small[:, None], small[1:])
    on_engine(lambda a, b: (a // b, a % b)).serves(INTEGERS[:, None], INTEGERS[1:])


def test_a_whole_quotient_of_floats_is_whole(on_engine):
    whole = torch.arange(1.0, 2000)
    program = on_engine(lambda a, b: ((a / 41).floor(), (a / b).long(), a // 4, a % 0.5))
    program.serves(whole * 41, whole, rtol=0, atol=0)


def test_bits_and_powers_of_integers_equal_eager(on_engine):
    def program(a, n):
        return a & -4, a | n, a ^ n, ~a, a << n, a >> n, a**n, a**0, ~(n.to(torch.uint8))

    on_engine(program).serves(torch.arange(-9, 10)[:, None], torch.arange(7))


def test_sorting_keeps_equal_elements_in_order(on_engine):
    x = torch.randint(-3, 3, (5, 40)).float()

    def orders(x):
        down = x.sort(dim=0, descending=True, stable=True)
        return *x.sort(stable=True), *down, x.sort().values, x.topk(9).values

    program = on_engine(orders)
    program.serves(x.masked_fill(x == 2, inf))


def test_a_row_that_attends_to_nothing_is_zero(on_engine):
    x, mask = torch.randn(1, 2, 3, 8), torch.ones(3, 3, dtype=torch.bool).tril(-1)
    on_engine(functional.scaled_dot_product_attention).serves(x, x + 1, x + 2, mask)


def test_a_nan_among_the_values_of_attention_reaches_the_result(on_engine):
    q, k, v = torch.randn(3, 1, 2, 20, 8)
    v[0, 1, 4, 2] = nan
    on_engine(functional.scaled_dot_product_attention).serves(q, k, v)


def _resize(x, mode):
    return functional.interpolate(x, scale_factor=2, mode=mode)


WITH_CHANGING_SIZES = {
    "a copy of an argument": torch.clone,
    "a negative size divided": lambda x: x + (-x.shape[2] // 2) + (-x.shape[3] % 3),
    "a gather from a corner": lambda x: x.gather(3, (x[:1, :2, :3] > 0).long()),
    "nearest neighbours": functools.partial(_resize, mode="nearest"),
    "adaptive pooling": lambda x: (
        functional.adaptive_max_pool2d(x, 4) + functional.adaptive_avg_pool2d(x, 4)
    ),
    "pooling with ceil_mode": lambda x: functional.max_pool2d(x, 3, 2, ceil_mode=True),
    "sampling": lambda x: functional.grid_sample(x, x[..., :2], align_corners=False),
}


@pytest.mark.parametrize("name", WITH_CHANGING_SIZES)
def test_the_engine_follows_changing_sizes(on_engine, name):
    program = on_engine(WITH_CHANGING_SIZES[name], dynamic=True)
    for shape in ((2, 3, 10, 7), (4, 3, 9, 12)):
        program.equals_eager(torch.randn(shape), atol=1e-5)
        assert program.engine_calls
        assert all("float64" in reason for reason in program.reasons)  # A scale, from sizes.


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_segment_sum_adds_every_row_that_shares_an_index(on_engine, axis, dynamic):
    def sums(x, index, rows):
        spread = index.view(-1, *[1] * (2 - axis)).expand_as(rows)
        return x.index_add(axis, index, rows), x.scatter_add(axis, spread, rows)

    compiled = on_engine(sums, dynamic=dynamic)
    for count in (3000, 7):
        x, index = torch.randn(4, 5, 6), torch.randint(4, (count,))
        compiled.serves(x, index, torch.randn_like(x.index_select(axis, index)), atol=1e-3)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("include_self", [False, True])
def test_reductions_by_index_equal_eager(on_engine, include_self, by_rows):
    def reduced(x, index, rows):
        index = index[:, :1].expand_as(rows) if by_rows else index
        names = "sum", "mean", "amax", "amin"
        return [x.scatter_reduce(0, index, rows, name, include_self=include_self) for name in names]

    x, index, rows = torch.randn(9, 5), torch.randint(7, (40, 5)), torch.randn(40, 5)
    rows[0, 0], rows[1, 1], rows[:, 2] = inf, -inf, -inf
    compiled = on_engine(reduced)
    compiled.serves(x, index, rows, atol=1e-5)
    rows[3, 3] = nan
    with pytest.warns(UserWarning, match="meets a NaN"):
        compiled.equals_eager(x, index, rows, atol=1e-5)
