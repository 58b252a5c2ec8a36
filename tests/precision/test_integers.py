import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import FxsplitWarning
from fxsplit_backend.ir.quantization import recipes, rewrite, survey
from fxsplit_backend.ir.quantization.recipes import Recipe
from fxsplit_backend.ir.quantization.survey import Option
from fxsplit_backend.precision import mixes
from fxsplit_backend.storage import graphs
from fxsplit_backend.targets.ir_target.process import has_vnni
from fxsplit_backend.verify.measures import precision_error

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore:This CPU has no VNNI"),
]
WIDTH = 256
both_engines = pytest.mark.parametrize("target", ["openvino", "onnxruntime"])


@pytest.fixture
def costs_as_with_vnni(monkeypatch):
    """Without VNNI other recipes are faster, and fixed scales would not be chosen everywhere."""
    monkeypatch.setattr(recipes, "_SATURATING_MULTIPLY_ADD", recipes._MULTIPLY_ADD["fixed"])


class Blocks(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(count)
        )
        self.eval()

    def forward(self, x):
        for block in self.blocks:
            x = 0.3 * x + block(x)
        return x


def rows(scale=1.0):
    return torch.randn(2, 64, WIDTH) * scale


def warmed(model, make_input=rows, calls=8, **options):
    fxsplit.accelerate(model, {"precision": "int8", "cache_dir": None, **options})
    with fxsplit.warm_up():
        for _ in range(calls):
            model(make_input())
    return model


def served(model, x):
    """The error of one call against eager, and the report of its piece."""
    with fxsplit.record() as report:
        got = model(x)
    [[piece]] = [graph["pieces"] for graph in report.to_dict()["graphs"]]
    assert piece["calls"]["engine"] == 1
    with torch.compiler.set_stance("force_eager"), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return precision_error(got, model(x).detach()), piece


def precisions(piece):
    return {layer["layer"]: layer["precision"] for layer in piece["notes"]["layers"]}


@both_engines
def test_without_a_warm_up_the_first_call_is_quantized_on_the_fly(run, target):
    model, x = Blocks(), rows()
    result, [piece] = run(model, x, precision="int8", targets=target)
    note = piece["notes"]["precision"]
    assert (note["used"], note["calls_calibrated"], piece["calls"]["engine"]) == ("int8", 0, 1)
    assert all("on-the-fly" in precision for precision in precisions(piece).values())
    assert 1e-3 < precision_error(result, model(x)) <= note["error"] * 1.001 <= 0.1
    assert note["bytes_saved"] > 0.7 * sum(p.nbytes for p in model.parameters())


@both_engines
def test_a_warm_up_gives_fixed_scales_that_hold_on_other_inputs(target, costs_as_with_vnni):
    model = warmed(Blocks(), targets=target)
    for _ in range(10):
        error, piece = served(model, rows())
        assert 1e-3 < error <= 0.1
    assert set(precisions(piece).values()) == {"int8, fixed scales"}


def test_one_batch_is_enough_to_calibrate():
    model = warmed(Blocks(), lambda: torch.randn(8, 64, WIDTH), calls=1)
    note = served(model, rows())[1]["notes"]["precision"]
    assert note["calls_calibrated"] == 8


def test_the_layer_that_would_spoil_the_result_is_the_one_that_stays_in_float():
    class Cancelling(Blocks):
        def __init__(self):
            super().__init__()
            self.spread = nn.Linear(WIDTH, WIDTH, bias=False)
            self.register_buffer("column", torch.randn(WIDTH))
            self.spread.weight += 30 * self.column * torch.randn(WIDTH, 1).sign()
            self.register_buffer("signs", (self.spread.weight @ self.column).sign())

        def forward(self, x):
            x = super().forward(x)
            return self.spread(x) - 30 * (x * self.column).sum(-1, keepdim=True) * self.signs

    error, piece = served(warmed(Cancelling().eval()), rows())
    assert 1e-3 < error <= 0.1
    assert [name for name, used in precisions(piece).items() if used == "float"] == ["spread"]


def test_smoothing_lets_channels_with_outliers_have_fixed_scales():
    sizes = torch.ones(WIDTH).index_fill(0, torch.arange(4), 60)
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH)).eval()
    model[0].weight /= sizes
    error, piece = served(warmed(model, lambda: rows() * sizes), rows() * sizes)
    assert 1e-3 < error <= 0.1
    assert precisions(piece) == {"0": "int8, fixed scales"}


@both_engines
def test_a_few_huge_channels_are_set_apart_in_float(target):
    """Their weights are large too, so smoothing has nowhere to move their range."""
    sizes = torch.ones(4 * WIDTH).index_fill(0, torch.tensor([3, 500, 1023]), 300)
    model = nn.Sequential(nn.Linear(4 * WIDTH, 4 * WIDTH)).eval()
    model[0].weight *= sizes**0.5

    def make():
        return torch.randn(2, 64, 4 * WIDTH) * sizes

    error, piece = served(warmed(model, make, targets=target, tolerance=1e-3), make())
    assert 1e-6 < error <= 1e-3
    assert precisions(piece)["0"].endswith("48 channels in float")


def test_a_layer_with_one_row_a_call_gets_no_fixed_scales():
    model = nn.Sequential(nn.Linear(8 * WIDTH, 4 * WIDTH)).eval()
    model = warmed(model, lambda: torch.randn(1, 8 * WIDTH).relu() ** 3, calls=16)
    error, piece = served(model, torch.randn(1, 8 * WIDTH).relu() ** 3)
    assert 1e-3 < error <= 0.1
    assert "fixed" not in precisions(piece)["0"]


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.ReLU(), nn.Identity()])
@both_engines
def test_scales_by_row_clip_no_input_that_the_calibration_has_not_seen(
    monkeypatch, target, activation
):
    only = [Recipe("rows", smoothing=0.5)]
    for module in (mixes, survey):
        monkeypatch.setattr(module, "recipes_for", lambda *_, **__: only)
    model = nn.Sequential(activation, nn.Linear(WIDTH, 4 * WIDTH)).eval()
    model = warmed(model, lambda: rows().abs(), targets=target, verify=False)
    error, piece = served(model, rows())
    assert precisions(piece) == {"1": "int8, on-the-fly scales by row"}
    assert 1e-3 < error <= 0.04


@pytest.mark.parametrize("activation", [nn.GELU(), nn.ReLU()])
def test_rows_after_an_activation_are_rounded_without_a_sign(monkeypatch, activation):
    for module in (mixes, survey):
        monkeypatch.setattr(module, "recipes_for", lambda *_, **__: [Recipe("rows", smoothing=0.5)])

    def error():
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(WIDTH), activation, nn.Linear(WIDTH, 4 * WIDTH)).eval()
        return served(warmed(model), rows())[1]["notes"]["layers"][0]["error"]

    unsigned = error()
    monkeypatch.setattr(rewrite, "_floor_of", lambda x: None)
    assert unsigned < 0.9 * error()


@pytest.mark.parametrize("tolerance", [0.1, 0.015])
def test_the_layers_predicted_errors_add_up_to_the_measured_one(tolerance):
    model, x = warmed(Blocks(), tolerance=tolerance), rows()
    piece, got = served(model, x)[1], model(x)
    with torch.compiler.set_stance("force_eager"):
        want = model(x)
    predicted = math.hypot(*(layer["error"] for layer in piece["notes"]["layers"]))
    assert float((got - want).norm() / want.norm()) == pytest.approx(predicted, rel=0.25)


def test_no_error_is_taken_on_for_the_last_percent_of_the_saving():
    safe, bold = Option(Recipe("rows"), 0.001, 99.5), Option(Recipe("fixed"), 0.5, 100)
    table = Option(Recipe("float"), 0.01, 0.001)
    chosen = mixes.within({"layer": [safe, bold], "table": [table]}, budget=1)
    assert chosen == {"layer": safe, "table": table}


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b = nn.Linear(2 * WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, 4 * WIDTH)
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def wide(count=64):
    return torch.randn(count, 2 * WIDTH)


def test_a_flattened_input_is_quantized():
    model = warmed(Wrapped(lambda m, x: m.a(x.flatten(1))), lambda: torch.randn(64, 2, WIDTH))
    error, piece = served(model, torch.randn(64, 2, WIDTH))
    assert 1e-3 < error <= 0.1 and precisions(piece)["a"].startswith("int8")


@pytest.mark.usefixtures("waiting")
def test_an_input_that_is_only_joined_to_another_is_watched_for_drift(costs_as_with_vnni):
    model = warmed(Wrapped(lambda m, x: m.a(torch.cat([x, x]))), wide)
    for _ in range(5):
        model(wide())
    with pytest.warns(FxsplitWarning, match="safer mix"):
        assert served(model, 20 * wide())[0] <= 0.1


@pytest.mark.usefixtures("waiting")
def test_a_short_call_that_drifts_gets_a_safer_mix_and_not_float32(costs_as_with_vnni):
    model = warmed(Wrapped(lambda m, x: m.a(x)), wide)
    with pytest.warns(FxsplitWarning, match="safer mix"):
        error, piece = served(model, 20 * wide(4))
    assert 1e-3 < error <= 0.1 and "on-the-fly" in precisions(piece)["a"]


def test_a_layer_that_only_decides_a_comparison_stays_in_float():
    model = warmed(Wrapped(lambda m, x: m.a(x) * (m.b(x.tanh()) > 0)), wide)
    used = precisions(served(model, wide())[1])
    assert used["a"].startswith("int8") and used["b"] == "float"


def test_results_in_the_millions_are_not_taken_for_masks():
    model = warmed(Wrapped(lambda m, x: m.a(x) * 1e6), wide, tolerance=0.015)
    error, piece = served(model, wide())
    assert 1e-3 < error <= 0.015 and precisions(piece)["a"].startswith("int8")


@pytest.mark.parametrize("mask", [-1e4, -1e5, -9984])
def test_a_mask_that_is_added_to_logits_hides_no_error(mask):
    want, added = torch.randn(8, 100), mask * (torch.arange(100) % 2)
    assert precision_error(1.2 * want + added, want + added) == pytest.approx(0.2, rel=1e-3)


def test_a_weight_that_is_used_twice_saves_its_bytes_once():
    model = warmed(Wrapped(lambda m, x: m.a(x) + m.a(x.tanh())), wide)
    saved = served(model, wide())[1]["notes"]["precision"]["bytes_saved"]
    assert saved == pytest.approx(model.a.weight.nbytes / 2, rel=0.02)


def test_a_tolerance_that_no_layer_meets_keeps_float32_and_says_so(run):
    model, x = Blocks(), rows()
    with pytest.warns(FxsplitWarning, match="no layer gains in int8 within an error of 1.00e-05"):
        result, [piece] = run(model, x, precision="int8", tolerance=1e-5)
    assert piece["calls"]["engine"] == 1
    assert precision_error(result, model(x)) < 1e-5


@pytest.mark.usefixtures("waiting")
def test_flat_inputs_put_quantizing_off():
    model = warmed(Blocks(), lambda: torch.zeros(2, 64, WIDTH))
    error, piece = served(model, torch.zeros(2, 64, WIDTH))
    assert error < 1e-5 and "layers" not in piece["notes"]
    assert 1e-3 < served(model, rows())[0] <= 0.1


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def network():
    def block():
        return Residual(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1))

    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), block(), block()).eval()


def image():
    return torch.rand(1, 3, 48, 48) * 4 - 2


def test_convolutions_are_quantized_by_a_warm_up(costs_as_with_vnni):
    error, piece = served(warmed(network(), image, calls=32), image())
    assert 1e-3 < error <= 0.1
    assert list(precisions(piece).values()) == ["int8, fixed scales"] * 5


def test_convolutions_without_a_warm_up_get_advice(run):
    with pytest.warns(FxsplitWarning, match=r"inside warm_up\(\) to calibrate"):
        run(network(), image(), precision="int8")


def test_an_embedding_table_is_quantized(run):
    model, ids = (
        nn.Sequential(nn.Embedding(1000, 128), nn.Tanh()).eval(),
        torch.randint(1000, (4, 9)),
    )
    result, [piece] = run(model, ids, precision="int8")
    assert precisions(piece) == {"0": "int8, weights only"}
    assert 1e-3 < precision_error(result, model(ids)) < 0.02


@both_engines
def test_int4_leaves_some_layers_in_int8_to_keep_the_tolerance(target):
    def bits(tolerance):
        model = warmed(Blocks(), precision="int4", tolerance=tolerance, targets=target)
        error, piece = served(model, rows())
        assert tolerance / 10 < error <= tolerance
        return {used[:4] for used in precisions(piece).values()}

    assert (bits(0.5), bits(0.04)) == ({"int4"}, {"int4", "int8"})


def test_what_an_integer_result_depends_on_stays_exact(run):
    chooser, other, x = Blocks(1), Blocks(1), rows()
    (chosen, floats), [piece] = run(
        lambda x: (chooser(x).argmax(-1), other(-x)), x, precision="int8"
    )
    assert torch.equal(chosen, chooser(x).argmax(-1))
    assert len(piece["notes"]["layers"]) == 2 and precision_error(floats, other(-x)) > 1e-3


def test_pieces_share_the_tolerance_by_their_work(run):
    small, large = Blocks(1), Blocks(3)
    options = {"precision": "int8", "exclude_ops": ["aten.sin"]}
    _, [first, _, last] = run(lambda x: large(small(x).sin()), rows(), **options)
    tolerances = [piece["notes"]["precision"]["tolerance"] for piece in (first, last)]
    assert tolerances == pytest.approx([0.05, 0.0866], rel=0.02)


def test_a_piece_with_only_integer_results_stays_in_float32_and_says_so(run):
    model, x = Blocks(1), rows()
    with pytest.warns(FxsplitWarning, match="result depends on each of its layers"):
        result, _ = run(lambda x: model(x).argmax(-1), x, precision="int8")
    assert torch.equal(result, model(x).argmax(-1))


@pytest.mark.parametrize("scale", [30, 0.01])
@pytest.mark.usefixtures("waiting")
def test_inputs_that_leave_the_calibrated_range_get_a_safer_mix_at_once(scale):
    model = Blocks()
    for name, parameter in model.named_parameters():
        parameter *= "weight" in name
    warmed(model)
    for _ in range(20):
        model(rows())
    with pytest.warns(FxsplitWarning, match="was off by .* in int8.* has a safer mix"):
        error, piece = served(model, rows(scale))
    assert 1e-3 < error <= 0.1
    assert "int8, fixed scales" not in precisions(piece).values()


def test_a_nan_in_an_input_is_not_rounded_away():
    model, x = warmed(Blocks()), rows()
    x[0, 3, 5] = math.nan
    with pytest.warns(FxsplitWarning, match="left a call to the host"):
        assert model(x)[0, 3].isnan().all()
    assert "int8, fixed scales" in precisions(served(model, rows())[1]).values()


@pytest.mark.usefixtures("waiting")
def test_a_changed_weight_is_quantized_again_with_the_same_calibration():
    model = warmed(Blocks())
    model.blocks[2][2].weight.neg_()
    error, piece = served(model, rows())
    assert 1e-3 < error <= 0.1
    assert set(precisions(piece).values()) == {"int8, fixed scales"}


def forbid_surveys(monkeypatch):
    def survey(*_):
        pytest.fail("the layers were surveyed again")

    monkeypatch.setattr(mixes.survey, "options_of", survey)


def test_the_cache_keeps_the_calibration(tmp_path, monkeypatch):
    def start():
        torch.manual_seed(0)
        return served(warmed(Blocks(), cache_dir=tmp_path), rows())

    first = start()
    forbid_surveys(monkeypatch)
    second = start()
    assert second[0] == first[0] and precisions(second[1]) == precisions(first[1])


@pytest.mark.parametrize("on_another_cpu", [False, True])
def test_a_saved_file_keeps_the_calibration(tmp_path, monkeypatch, on_another_cpu):
    model, x = warmed(Blocks()), rows()
    fxsplit.save(model, tmp_path / "model")
    fresh = Blocks()
    fresh.load_state_dict(model.state_dict())
    forbid_surveys(monkeypatch)
    with warnings.catch_warnings(action="ignore"):
        if on_another_cpu:
            monkeypatch.setattr(graphs, "key_of", lambda parts: "another")
        fxsplit.load(fresh, tmp_path / "model")
    error, piece = served(fresh, x)
    assert 1e-3 < error <= 0.1
    assert set(precisions(piece).values()) == {"int8, fixed scales"}


def test_a_loaded_engine_rounds_as_the_saved_one_did(tmp_path):
    model, x = warmed(Blocks(), precision="int4", tolerance=0.5), rows()
    recipes = precisions(served(model, x)[1]).values()
    assert any(("by group" if has_vnni() else "int4") in recipe for recipe in recipes)
    fxsplit.save(model, tmp_path / "model")
    fresh = Blocks()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fxsplit.load(fresh, tmp_path / "model")(x), model(x))


def test_the_report_has_each_layer_and_the_bytes_saved():
    model = warmed(Blocks())
    with fxsplit.record() as report:
        model(rows())
    assert "6 layers  linear  int8, fixed scales" in report.to_text()
    assert "blocks.1.2" in report.to_text(full=True)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.tuples(st.floats(0, 1), st.floats(0.01, 1)), max_size=4), max_size=8),
    st.floats(0, 3),
)
def test_a_mix_fits_its_budget_and_no_single_change_would_save_more(layers, budget):
    options = {str(i): [Option(Recipe("rows"), *o) for o in each] for i, each in enumerate(layers)}
    chosen = mixes.within(options, budget)
    left = budget - sum(option.noise for option in chosen.values())
    assert left >= -1e-9
    top = sum(max((o.saving for o in each), default=0) for each in options.values())
    has_nearly_all = sum(option.saving for option in chosen.values()) > 0.985 * top
    for name, each in options.items():
        now = chosen.get(name, Option(Recipe("rows"), 0, 0))
        assert (has_nearly_all and name in chosen) or not any(
            o.saving > now.saving and o.noise - now.noise < left - 1e-9 for o in each
        )


class Offset(nn.Module):
    """Its logits share a large offset, as GPT-2's do, beside which any error looks small."""

    def __init__(self):
        super().__init__()
        self.words, self.blocks = nn.Embedding(300, WIDTH), Blocks(2)
        self.head = nn.Linear(WIDTH, 300)
        self.head.weight *= 60
        self.head.bias -= 200
        self.eval()

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids)))


def test_int4s_default_keeps_a_language_models_next_token():
    def ids():
        return torch.randint(300, (1, 32))

    model, x = warmed(Offset(), ids, precision="int4"), ids()
    (_, piece), got = served(model, x), model(x).log_softmax(-1)
    with torch.compiler.set_stance("force_eager"):
        want = model(x).log_softmax(-1)
    assert (want.exp() * (want - got)).sum(-1).mean() < math.log(1.1)
    assert {used[:4] for used in precisions(piece).values()} == {"int4", "int8"}


def test_as_text_logits_have_no_error_for_an_offset_and_none_is_hidden_by_one():
    want, masks = torch.randn(8, 100), torch.zeros(100).index_fill(0, torch.arange(9), -math.inf)
    assert precision_error(want + masks + 5, want + masks, as_text=True) < 1e-5
    assert precision_error(1.2 * want - 100, want - 100, as_text=True) == pytest.approx(0.2, 1e-3)
