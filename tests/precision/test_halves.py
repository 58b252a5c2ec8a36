import copy

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import FxsplitWarning, Region
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.verify.measures import precision_error

pytestmark = pytest.mark.usefixtures("no_grad")

X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))

needs_bf16 = pytest.mark.skipif(
    OpenVINO().precision_obstacle("bf16") is not None, reason="this CPU has no bf16"
)


def error(got, want):
    return float((got - want).abs().max() / want.abs().max())


@needs_bf16
def test_bf16_is_used_within_the_tolerance_and_its_error_is_reported(run, mlp):
    result, [piece] = run(mlp, X, precision="bf16", tolerance=0.1)
    note = piece["notes"]["precision"]
    assert (note["used"], note["share_of_layers"], piece["calls"]["engine"]) == ("bf16", 1, 1)
    assert result.dtype is torch.float32
    assert 1e-4 < error(result, mlp(X)) <= note["error"] * 1.001 <= 0.1


@needs_bf16
def test_a_sensitive_layer_stays_in_float32(run, mlp):
    mlp[0].bias += 300  # The norm after it takes this away again, and with it bf16's digits.
    result, [piece] = run(mlp, X, precision="bf16", tolerance=0.05)
    assert piece["notes"]["precision"]["share_of_layers"] == 7 / 8
    assert 1e-4 < error(result, mlp(X)) <= 0.05


@needs_bf16
def test_a_tolerance_that_nothing_meets_keeps_float32_and_says_so(run, mlp):
    with pytest.warns(FxsplitWarning, match="stays in float32"):
        result, [piece] = run(mlp, X, precision="bf16", tolerance=1e-5)
    assert piece["calls"]["engine"] == 1
    assert error(result, mlp(X)) < 1e-5


@needs_bf16
def test_convolutions_are_reduced_too(run):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 1))
    x = torch.randn(1, 8, 12, 12)
    result, [piece] = run(model.eval(), x, precision="bf16")
    assert piece["calls"]["engine"] == 1
    assert 1e-4 < error(result, model(x)) <= 2e-2


def test_a_precision_that_the_engine_lacks_is_said_and_not_used(run, mlp):
    with pytest.warns(FxsplitWarning, match="precision='f16' is not used"):
        result, [piece] = run(mlp, X, precision="f16", targets="onnxruntime")
    assert piece["calls"]["engine"] == 1
    assert error(result, mlp(X)) < 1e-5


def test_a_bfloat16_model_runs_on_the_engine(run):
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)).bfloat16().eval()
    x = torch.randn(3, 256).bfloat16()
    result, [piece] = run(model, x)
    assert (piece["calls"]["engine"], result.dtype) == (1, torch.bfloat16)
    assert error(result, model(x)) < 2e-2


@needs_bf16
@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_mask_in_the_result_does_not_hide_the_error(run, mlp, mask):
    _, [piece] = run(lambda x: mlp(x).masked_fill(x > 1, mask), X, precision="bf16", tolerance=0.1)
    assert 1e-3 < piece["notes"]["precision"]["error"] < 0.1


@needs_bf16
@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (lambda y: y > 0, X.repeat(64, 1).cumsum(0).sin(), "changes an integer"),
        (lambda y: y.argmax(-1), X[:1], "cannot show the error"),
    ],
)
def test_results_that_allow_no_measure_keep_float32(run, function, x, reason):
    layer = nn.Linear(64, 64, bias=False)
    with pytest.warns(FxsplitWarning, match=reason):
        result, [piece] = run(lambda x: function(layer(x)), x, precision="bf16")
    assert (piece["notes"]["precision"]["used"], piece["calls"]["engine"]) == ("float32", 1)
    assert torch.equal(result, function(layer(x)))


@needs_bf16
def test_a_declined_first_call_leaves_the_engine_on(run, mlp):
    with pytest.warns(FxsplitWarning, match="the engine stays on"):
        _, [piece] = run(lambda x, i: (mlp(x), i * 3), X, torch.tensor([2**40]), precision="bf16")
    assert (piece["target"], piece["calls"]["host"]) == ("openvino", 1)


@needs_bf16
def test_a_piece_with_no_layer_is_not_said_to_be_reduced(run):
    _, [piece] = run(lambda x: x.sin() + 1, X, precision="bf16")
    assert piece["notes"]["precision"]["used"] == "unchanged"


def test_all_pieces_share_one_warning(run, mlp):
    with pytest.warns(FxsplitWarning, match="is not used") as caught:
        run(mlp, X, precision="bf16", targets="eager", exclude_ops="aten.gelu")
    assert sum(w.category is FxsplitWarning for w in caught) == 1


class RoundsWeights(OpenVINO):
    """Has a lower precision on any CPU: each linear layer is a part, whose weight it rounds."""

    def precision_obstacle(self, precision):
        return None

    def parts_of_layers(self, region):
        return list(range(len(self._weights(region))))

    def lower(self, region):
        for part, weight in enumerate(self._weights(region)):
            if part in region.spec.reduced:
                weight.copy_(
                    weight.bfloat16() if region.spec.precision == "bf16" else weight.half()
                )
        return super().lower(Region(region.module, region.example_inputs))

    def _weights(self, region):
        return [weight for weight in region.module.buffers() if weight.dim() == 2]


def test_the_search_keeps_the_most_parts_that_fit_the_tolerance(run, mlp):
    notes = []
    for tolerance in (0.1, 4e-3):
        options = {"targets": [RoundsWeights()], "precision": "bf16", "tolerance": tolerance}
        result, [piece] = run(mlp, X, **options)
        notes.append(note := piece["notes"]["precision"])
        assert (note["used"], piece["calls"]["engine"]) == ("bf16", 1)
        assert 1e-4 < error(result, mlp(X)) <= note["error"] * 1.001 <= tolerance * 1.001
    assert 1 == notes[0]["share_of_layers"] > notes[1]["share_of_layers"]


def test_a_search_that_finds_nothing_or_cannot_measure_keeps_float32(run, mlp):
    options = {"targets": [RoundsWeights()], "precision": "bf16"}
    with pytest.warns(FxsplitWarning, match="bf16 gives an error of"):
        result, [piece] = run(mlp, X, tolerance=1e-5, **options)
    assert piece["calls"]["engine"] == 1 and error(result, mlp(X)) < 1e-5
    with pytest.warns(FxsplitWarning, match="the engine stays on"):
        _, [piece] = run(lambda x, i: (mlp(x), i * 3), X, torch.tensor([2**40]), **options)
    assert piece["notes"]["precision"]["used"] == "float32"
    assert (piece["target"], piece["calls"]["host"]) == ("openvino", 1)


def test_flat_inputs_put_the_search_off(mlp, waiting):
    options = {"targets": [RoundsWeights()], "precision": "bf16", "tolerance": 0.1}
    fast = torch.compile(mlp, backend="fxsplit", options=options)
    assert error(fast(flat := torch.zeros_like(X)), mlp(flat)) < 1e-5
    assert 1e-4 < error(fast(X), mlp(X)) <= 0.1


class Scorer(nn.Module):
    """`score`'s weights cancel on an offset that all channels share, until they are rounded."""

    def __init__(self):
        super().__init__()
        self.score, self.other = nn.Linear(64, 32, bias=False), nn.Linear(64, 32, bias=False)
        self.score.weight -= self.score.weight.mean(1, keepdim=True)
        self.eval()

    def forward(self, x):
        return self.score(x) + self.other(x - x.mean(1, keepdim=True))


def draw(offset=0.0):
    return torch.randn(16, 64) + offset


def warmed(model, inputs, precision, tolerance):
    options = {"targets": [RoundsWeights()], "precision": precision, "tolerance": tolerance}
    fast = fxsplit.accelerate(copy.deepcopy(model), options)
    with fxsplit.warm_up():
        for x in inputs:
            fast(x)
    return fast


def served(fast, model, x):
    with fxsplit.record() as report:
        found = precision_error(fast(x), model(x))
    [[piece]] = [graph["pieces"] for graph in report.to_dict()["graphs"]]
    return found, piece["calls"]["engine"], piece["notes"]["precision"]


both_halves = pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("bf16", 0.02), pytest.param("f16", 0.0025, marks=pytest.mark.slow)],
)


@both_halves
def test_every_call_of_the_warm_up_chooses_the_parts(precision, tolerance):
    model = Scorer()
    fast = warmed(model, [draw(), draw(), draw(), draw(30), draw()], precision, tolerance)
    found, on_engine, note = served(fast, model, draw(30))
    assert (on_engine, note["share_of_layers"]) == (1, 0.5) and note["calls_calibrated"] >= 5
    assert tolerance / 100 < found <= tolerance


@both_halves
@pytest.mark.usefixtures("waiting")
def test_a_later_call_past_the_tolerance_is_seen_and_gets_fewer_parts(precision, tolerance):
    model = Scorer()
    fast = warmed(model, [draw() for _ in range(5)], precision, tolerance)
    for _ in range(10):
        assert served(fast, model, draw())[2]["share_of_layers"] == 1
    with pytest.warns(FxsplitWarning, match=f"was off by .* in {precision}.* has a safer mix"):
        found, on_engine, note = served(fast, model, draw(100))
    assert (on_engine, note["share_of_layers"]) == (1, 0.5) and found <= tolerance


@pytest.mark.usefixtures("waiting")
def test_a_score_near_zero_is_checked_although_its_input_is_ordinary():
    model = nn.Linear(64, 1, bias=False).eval()
    weight = model.weight[0] / model.weight[0].square().sum()

    def scoring(score):
        x = torch.randn(1, 64).clamp(-1.9, 1.9)
        return x + (score - model(x)) * weight

    fast = warmed(model, [scoring(1 + i / 8) for i in range(8)], "bf16", 0.02)
    assert [served(fast, model, scoring(1.5))[1] for _ in range(10)] == [1] * 10
    with pytest.warns(FxsplitWarning, match="was off by|stays in float32"):
        assert served(fast, model, scoring(1e-3))[0] <= 0.02
