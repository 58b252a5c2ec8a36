import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OnnxRuntime, OpenVINO

pytestmark = pytest.mark.usefixtures("no_grad")


class Attention(nn.Module):
    def __init__(self, width, bias):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias) for _ in range(4))

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(2, (4, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return x + self.out(attended.transpose(1, 2).flatten(2))


def watched(engine):
    class Watched(engine):
        def __init__(self):
            super().__init__()
            self.programs = []

        def compile(self, program, entry):
            self.programs.append(program)
            return super().compile(program, entry)

    return Watched()


def inputs(batch, length, width):
    mask = torch.rand(batch, 1, length, length) > 0.3
    mask[0, 0, 1] = False
    return torch.randn(batch, length, width), mask


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("engine", [OpenVINO, OnnxRuntime])
def test_joined_products_and_late_zeros_equal_eager(engine, bias):
    model, target = Attention(32, bias).eval(), watched(engine)
    fast = torch.compile(model, backend="fxsplit", options={"targets": [target], "verify": False})
    for shape in [(2, 5), (3, 7), (4, 6)]:
        given = inputs(*shape, 32)
        torch.testing.assert_close(fast(*given), model(*given), rtol=1e-4, atol=1e-5)
    assert len(target.programs) == 2
    for program in target.programs:
        users = program.users()
        [attention] = [value for value in users if value.op == "attention"]
        assert sum(value.op == "matmul" for value in users) == 2
        assert [user.op for user in users[attention]] == ["permute"]


def test_wide_layers_keep_nans_and_infinities(run):
    model, x = nn.Linear(512, 512).eval(), torch.randn(64, 512)
    x[1, 0], x[2, 0] = torch.nan, -torch.inf
    result, [piece] = run(model, x, verify=False)
    assert piece["calls"]["engine"] == 1
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.usefixtures("waiting")
def test_a_retired_engine_comes_back_once_if_its_graph_runs_again(mlp):
    target = watched(OpenVINO)
    fast = torch.compile(mlp, backend="fxsplit", options={"targets": [target]})
    with fxsplit.record() as report:
        for rows in (1, 3, 1, 5, 1):  # The general graph does not cover a size of 1.
            x = torch.randn(rows, 64)
            torch.testing.assert_close(fast(x), mlp(x), rtol=1e-4, atol=1e-4)
    fixed, general, again = target.programs
    assert again.arguments == fixed.arguments != general.arguments
    assert [g["pieces"][0]["calls"]["engine"] for g in report.to_dict()["graphs"]] == [3, 2]


def test_a_bias_that_stretches_its_product_is_no_part_of_a_layer(run):
    first, second, bias = (nn.Parameter(torch.randn(shape)) for shape in ((8, 1), (8, 1), (5,)))

    def function(x):
        return x @ first + bias, x @ second + bias, (x.sin() @ first + bias).reshape(4, 5, 1)

    x = torch.randn(4, 8)
    result, [piece] = run(function, x, verify=False)
    assert piece["calls"]["engine"] == 1
    torch.testing.assert_close(result, function(x))


@pytest.mark.parametrize("engine", [OpenVINO, OnnxRuntime])
def test_a_mask_indexed_by_its_own_positions_needs_no_lookup(engine):
    def function(mask, fewer):
        rows, columns = (torch.arange(size) for size in mask.shape)
        whole = mask[rows[:, None, None, None], (columns + 0)[None, None, None, :]]
        some = mask[rows[:, None], torch.arange(len(fewer))]
        return whole * 2, some * 2, mask[rows[None, :], columns[:, None]] * 2

    target = watched(engine)
    options = {"targets": [target], "verify": False}
    fast = torch.compile(function, backend="fxsplit", dynamic=True, options=options)
    for rows, columns, fewer in [(3, 5, 4), (6, 4, 2)]:
        given = torch.randn(rows, columns), torch.empty(fewer)
        torch.testing.assert_close(fast(*given), function(*given))
    [program] = target.programs
    assert sum(value.op == "take" for value in program.values()) == 2
    with pytest.raises(IndexError):
        fast(torch.randn(3, 5), torch.empty(7))
