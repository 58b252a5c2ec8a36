import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit_backend as fxsplit
from benchmarks.drift import DRIFTS, TOLERANCE
from fxsplit_backend import FxsplitWarning
from fxsplit_backend.ir.quantization import recipes
from fxsplit_backend.precision.quantizer import Quantizer
from fxsplit_backend.target import Gauged
from fxsplit_backend.verify.envelope import Envelope
from fxsplit_backend.verify.measures import precision_error
from fxsplit_backend.verify.schedule import DOUBT, DRIFT, SHAPE, CheckSchedule
from tests.verify.graphs import traced

pytestmark = [
    pytest.mark.usefixtures("no_grad", "waiting"),
    pytest.mark.filterwarnings("ignore:This CPU has no VNNI"),
]
WIDENING = DRIFTS["all channels widen"]


def mlp():
    first, second = nn.Linear(256, 512, bias=False), nn.Linear(512, 256, bias=False)
    return nn.Sequential(first, nn.GELU(), second, nn.LayerNorm(256)).eval()


def warmed(model, draw, calls=8, **options):
    given = {"precision": "int8", "tolerance": TOLERANCE, "cache_dir": None, **options}
    fast = fxsplit.accelerate(copy.deepcopy(model), given)
    with fxsplit.warm_up():
        for _ in range(calls):
            fast(draw())
    return fast


def serve(fast, model, draw, calls):
    """The worst error, and the report of the piece."""
    with fxsplit.record() as report:
        worst = max(precision_error(fast(x), model(x)) for x in (draw() for _ in range(calls)))
    [[piece]] = [graph["pieces"] for graph in report.to_dict()["graphs"]]
    return worst, piece


def settled(fast, model, draw):
    """Past the first checks, which would see any drift."""
    worst, piece = serve(fast, model, draw, 12)
    assert 1e-3 < worst <= TOLERANCE and piece["calls"]["engine"] == 12
    return piece


@pytest.mark.parametrize("name", DRIFTS)
@pytest.mark.parametrize(
    "target", ["openvino", pytest.param("onnxruntime", marks=pytest.mark.slow)]
)
def test_a_drift_is_seen_on_the_call_that_has_it(name, target, monkeypatch):
    if target == "onnxruntime":  # Its usual scales, by group, follow these drifts.
        monkeypatch.setitem(recipes._MULTIPLY_ADD, "fixed", 0)
        monkeypatch.setattr(recipes, "_SATURATING_MULTIPLY_ADD", 0)
    model, drift = mlp(), DRIFTS[name]
    settled(fast := warmed(model, drift.before, targets=target), model, drift.before)
    with pytest.warns(FxsplitWarning, match="was off by .* in int8|stays in float32"):
        worst, piece = serve(fast, model, drift.after, 10)
    assert worst <= 2 * TOLERANCE and piece["calls"]["engine"] >= 7


@pytest.mark.slow
def test_images_whose_colours_drift_are_seen():
    model = nn.Sequential(nn.Conv2d(3, 64, 7), nn.ReLU(), nn.Conv2d(64, 64, 3)).eval()

    def tinted(*colour):
        return lambda: torch.rand(1, 3, 32, 32) * torch.tensor(colour).view(3, 1, 1)

    usual, faded = tinted(1, 1, 1), tinted(1, -1, 1)
    settled(fast := warmed(model, usual), model, usual)
    with pytest.warns(FxsplitWarning, match="was off by .* in int8|stays in float32"):
        assert serve(fast, model, faded, 4)[0] <= 2 * TOLERANCE


def test_token_ids_of_another_kind_are_seen():
    model = nn.Sequential(nn.Embedding(200, 256), mlp()).eval()
    model[0].weight[:100, 8:] /= 20

    def ids(start):
        return lambda: torch.randint(start, start + 100, (2, 64))

    settled(fast := warmed(model, ids(0)), model, ids(0))
    with pytest.warns(FxsplitWarning, match="was off by .* in int8|stays in float32"):
        assert serve(fast, model, ids(100), 4)[0] <= 2 * TOLERANCE


def test_calls_like_the_warm_ups_are_seldom_checked_and_a_loaded_model_sees_a_drift(tmp_path):
    model = mlp()
    fxsplit.save(warmed(model, WIDENING.before), tmp_path / "model")
    fast = fxsplit.load(copy.deepcopy(model), tmp_path / "model")
    _, piece = serve(fast, model, WIDENING.before, 100)
    assert piece["calls"]["engine"] == 100 and sum(piece["notes"].get("checks", {}).values()) <= 3
    with pytest.warns(FxsplitWarning, match="was off by .* in int8|another one now"):
        assert serve(fast, model, WIDENING.after, 1)[0] <= TOLERANCE


def test_only_frequent_calls_a_little_past_the_tolerance_start_a_search(monkeypatch):
    model, usual = mlp(), Quantizer.choose
    piece = settled(fast := warmed(model, WIDENING.before), model, WIDENING.before)
    searches = []
    monkeypatch.setattr(Quantizer, "choose", lambda *args: searches.append(1) or usual(*args))
    x, far = WIDENING.before(), WIDENING.after()
    with monkeypatch.context() as unchecked:
        unchecked.setattr(Envelope, "has_results", lambda *_: True)
        steps = (x.lerp(far, 1.1**-k) for k in range(40, 0, -1))
        near = next(y for y in steps if precision_error(fast(y), model(y)) > 1.2 * TOLERANCE)

    with pytest.warns(FxsplitWarning, match="a little past the tolerance"):
        worst, piece = serve(fast, model, near.clone, 1)
    assert worst < 1e-5 and piece["calls"]["host"] == 1
    settled(fast, model, WIDENING.before)
    assert not searches
    with pytest.warns(FxsplitWarning, match="safer mix"):
        assert serve(fast, model, near.clone, 3)[0] <= TOLERANCE
    assert len(searches) == 1


X = torch.randn(3, 9, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def module():
    return traced(torch.tanh, X.clone()).module


def reading(square):
    return Gauged([X], [("gauge", square)])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-20, 1e20), min_size=1, max_size=4), st.floats(0.1, 10))
def test_a_reading_is_trusted_only_near_one_that_has_passed(module, passed, factor):
    envelope, square = Envelope(module), passed[0] * factor**2
    for each in passed:
        envelope.add([X], reading(each))
    distance = min(math.sqrt(max(square / each, each / square)) for each in passed)
    is_trusted = envelope.has_results(reading(square), envelope.peaks_of([X]))
    assert distance > 1.41 or is_trusted
    assert distance < 1.69 or not is_trusted


@pytest.mark.parametrize("square", [math.inf, math.nan])
def test_a_reading_that_is_no_number_is_never_trusted(module, square):
    envelope = Envelope(module)
    envelope.add([X], reading(square))
    assert not envelope.has_results(reading(square), envelope.peaks_of([X]))


def test_a_check_of_some_rows_neither_stands_in_for_a_drifts_nor_vouches_for_it(module):
    schedule = CheckSchedule(module, routine=True)
    schedule.envelope = Envelope(module)
    schedule.passed(SHAPE, [X], reading(1), 0)
    assert schedule.after(SHAPE, reading(1), 0) == DRIFT
    schedule.passed(DOUBT, [X], reading(1), 0)
    assert schedule.after(SHAPE, reading(1), 0) == SHAPE
