"""`accelerate` runs `LSTM`, `GRU` and `RNN` on an engine's own kernel."""

import copy
import functools
import subprocess
import sys
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import fxsplit_backend as fxsplit
from tests.spies import pieces, served

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-4, equal_nan=True)
ENGINES = ["openvino", slow("onnxruntime")]


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.layer = kind(5, 6, **settings)
        self.head = nn.Linear((self.layer.proj_size or 6) * (1 + self.layer.bidirectional), 3)
        self.eval()

    def forward(self, x, state=None):
        output, state = self.layer(x, state)
        return self.head(output), output, state


def pair(model, target="openvino", **options):
    """The accelerated model, which nothing checks, and a plain copy."""
    options = {"targets": [target], "verify": False, "on_error": "raise"} | options
    plain = copy.deepcopy(model)
    return fxsplit.accelerate(model, options), plain


def call(fast, plain, *args, **tolerances):
    with fxsplit.record() as report:
        got = fast(*args)
    assert_close(got, plain(*args), **tolerances)
    return report


def serves(fast, plain, *args, **tolerances):
    report = call(fast, plain, *args, **tolerances)
    (piece,) = pieces(report)
    assert served(report) == (1, 0) and any(op.endswith(".input") for op in piece["ops"])


def traces():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


FORMS = {
    "lstm": (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    "gru": (nn.GRU, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
    "tanh": (nn.RNN, {"batch_first": True, "bias": False}),
    "relu": (nn.RNN, {"nonlinearity": "relu", "num_layers": 3, "bidirectional": True}),
    "lstm without biases": (nn.LSTM, {"bias": False}),
    "gru without biases": (nn.GRU, {"bias": False, "batch_first": True}),
}


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("form", ["lstm", *map(slow, list(FORMS)[1:])])
def test_one_trace_serves_every_length_and_batch(form, target):
    kind, settings = FORMS[form]
    (fast, plain), before = pair(Tagger(kind, **settings), target), traces()
    for shape in [(3, 4), (2, 9), (70, 2), (1, 4), (4, 1), (1, 1)]:
        x = torch.randn(*shape, 5)
        serves(fast, plain, x)
        assert min(shape) == 1 or fast(x)[1].stride() == plain(x)[1].stride()
        assert min(shape) == 1 or traces() == before + 1


@pytest.mark.parametrize("target", ENGINES)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [(nn.GRU, (1, 2)), slow(nn.LSTM, (1, 1)), slow(nn.LSTM, (3,)), slow(nn.RNN, (3,))],
)
def test_a_state_is_carried_from_call_to_call(kind, shape, target):
    (fast, plain), state = pair(Tagger(kind, num_layers=2), target), None
    for _ in range(3):
        state = plain(x := torch.randn(*shape, 5), state)[2]
        with torch.inference_mode():
            serves(fast, plain, x, state)


@pytest.mark.parametrize("target", ENGINES)
@pytest.mark.parametrize("form", [slow("lstm"), slow("gru"), "relu"])
def test_what_is_not_finite_gets_eagers_results(form, target):
    kind, settings = FORMS[form]
    (fast, plain), x = pair(Tagger(kind, **settings), target), torch.randn(3, 4, 5)
    serves(fast, plain, x)
    with pytest.warns(fxsplit.FxsplitWarning, match="a recurrent layer meets a NaN"):
        for bad in (nan, inf, -inf):
            assert served(call(fast, plain, x.index_fill(1, torch.tensor(2), bad))) == (0, 1)
    serves(fast, plain, x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*a recurrent layer meets a NaN")
@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_changed_weight_is_seen_even_if_it_is_not_finite(frozen, target, waiting):
    (fast, plain), x = pair(Tagger(), target, freeze_weights=frozen), torch.randn(3, 4, 5)
    serves(fast, plain, x)
    for model in (fast, plain):
        model.layer.weight_hh_l0.mul_(-2)
    serves(fast, plain, x)
    new = torch.randn(24, 5)
    for model in (fast, plain):
        model.layer.weight_ih_l0 = nn.Parameter(new.clone())
    serves(fast, plain, x)
    for model in (fast, plain):  # This goes past the layer's list of its weights.
        model.layer._parameters["bias_ih_l0"] = nn.Parameter(new[:, 0].clone())
    call(fast, plain, x)
    serves(fast, plain, x)
    for model in (fast, plain):
        model.layer.bias_hh_l0[7] = nan
    assert served(call(fast, plain, x)) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_is_computed_is_followed(wrap, waiting):
    plain, fast, x = Tagger(), Tagger(), torch.randn(3, 4, 5)
    for model in (fast, plain):
        wrap(model.layer, "weight_hh_l0")
    fxsplit.accelerate(fast, {"targets": ["openvino"]})
    for _ in range(3):
        assert served(call(fast, plain, x))[0]
        for weight in (*fast.parameters(), *plain.parameters()):
            weight.mul_(1.5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.filterwarnings("ignore::fxsplit_backend.FxsplitWarning")
def test_a_lower_precision_keeps_its_tolerance(precision):
    fast, plain = pair(Tagger(), precision=precision, verify=True)
    with fxsplit.warm_up():
        for _ in range(8):
            fast(torch.randn(9, 4, 5))
    serves(fast, plain, torch.randn(9, 4, 5), atol=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fxsplit_backend.FxsplitWarning")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_other_dtypes_get_eagers_results_with_one_trace(kind, dtype):
    (fast, plain), before = pair(Tagger(kind, batch_first=True).to(dtype)), traces()
    for length in (4, 7):
        call(fast, plain, torch.randn(3, length, 5).to(dtype), atol=8 * torch.finfo(dtype).eps)
    assert traces() == before + 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projection_stays_on_the_host_and_says_why():
    fast, plain = pair(Tagger(proj_size=2, bidirectional=True))
    report = call(fast, plain, torch.randn(3, 4, 5))
    assert "proj_size" in str(report) and served(report)[0]


class Packing(Tagger):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x.tanh(), lengths, True, enforce_sorted=False)
        output, state = self.layer(packed)
        return self.head(rnn.pad_packed_sequence(output, True)[0]), state


@pytest.mark.parametrize("kind", [nn.LSTM, slow(nn.GRU)])
def test_packed_sequences_get_eagers_results_and_need_no_trace_for_each_length(kind):
    fast, plain = pair(Packing(kind, bidirectional=True))
    counts = []
    for length in (4, 6, 9, 5, 12):
        lengths = torch.randint(1, length + 1, [3]).index_fill(0, torch.tensor(1), length)
        report = call(fast, plain, torch.randn(3, length, 5), lengths)
        assert any("aten.addmm.default" in p["ops"] for p in pieces(report) if p["calls"]["engine"])
        counts.append(traces())
    assert counts[1] == counts[-1]
    assert "runs in eager on packed sequences" in str(report)


@pytest.mark.slow
def test_the_breaks_of_one_model_are_not_told_of_another():
    x = torch.randn(3, 4, 5)
    call(*pair(Packing()), x, torch.tensor([4, 2, 3]))
    assert "Graph breaks" not in str(call(*pair(Tagger()), x))


def test_a_frozen_model_is_not_unrolled_when_gradients_are_on():
    fast, plain = pair(Tagger(nn.GRU).requires_grad_(False))
    with torch.enable_grad():
        serves(fast, plain, torch.randn(3, 4, 5))


class Dropping(Tagger):
    def forward(self, x):
        state = x.new_zeros(2, x.shape[1], 6)
        return torch.gru(x, state, self.layer._flat_weights, True, 2, 0.5, True, False, False)


class Casting(Tagger):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layer(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fxsplit_backend.FxsplitWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Dropping(nn.GRU, num_layers=2),
        lambda: Tagger(nn.GRU, num_layers=2, dropout=0.5).train(),
        lambda: Casting(nn.GRU),
        lambda: Casting(nn.RNN),
    ],
    ids=["dropout by a function", "dropout", "autocast of a GRU", "autocast of an RNN"],
)
def test_dropout_and_autocast_are_not_lost(make):
    (fast, plain), x, results = pair(make()), torch.randn(3, 4, 5), []
    for model in (fast, plain):
        torch.manual_seed(1)
        results.append(model(x))
    assert_close(*results, atol=0.02)


@pytest.mark.slow
def test_bad_arguments_raise_as_in_eager():
    (fast, plain), x = pair(Tagger(nn.GRU)), torch.randn(3, 4, 5)
    serves(fast, plain, x)
    for args in [
        (x[:0],),
        (x[..., :4],),
        (x, x.new_ones(1, 3, 6)),
        (x, torch.ones(1, 4, 6).double()),
    ]:
        with pytest.raises(RuntimeError) as expected:
            plain(*args)
        with pytest.raises(RuntimeError) as raised:
            fast(*args)
        assert str(expected.value) in str(raised.value)
    serves(fast, plain, x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fxsplit_backend.FxsplitWarning")
def test_training_and_other_compilers_are_as_they_were():
    (fast, plain), x = pair(Tagger()), torch.randn(3, 4, 5)
    serves(fast, plain, x)
    with torch.enable_grad():
        for model in (fast, plain):
            model.train()(x)[0].square().sum().backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in (fast, plain)))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(plain, backend="eager", fullgraph=True)(x)
    unrolled = torch.export.export(plain, (x,)).run_decompositions()
    assert "sigmoid" in str(unrolled.graph)
    assert_close(unrolled.module()(x), plain(x))


LOADING = """
import sys, torch, fxsplit_backend as fxsplit
from tests.serving.test_recurrent import FORMS, Tagger, serves, traces
plain, model = (Tagger(**FORMS["lstm"][1]) for _ in range(2))
fxsplit.load(model, sys.argv[1], {"on_miss": "raise"})
with torch.no_grad():
    serves(model, plain, torch.randn(2, 11, 5))
assert not traces()
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_another_process_loads_it_without_tracing(target, saved):
    file = saved(Tagger(**FORMS["lstm"][1]), lambda m: m(torch.randn(3, 4, 5)), targets=[target])
    subprocess.run([sys.executable, "-c", LOADING, file], check=True)
