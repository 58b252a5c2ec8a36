"""The checks that a served model's requests meet, with the real engine."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.verify import check
from tests.spies import perceptron, served
from tests.verify.test_schedule import Swapped, layers, warnings_of

pytestmark = pytest.mark.usefixtures("no_grad")
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}


@pytest.fixture
def checked(monkeypatch):
    """For each comparison with the host, the batch of its last result."""
    found, usual = [], check.difference

    def noting(module, args, got, *others):
        found.append(len(got[-1]))
        return usual(module, args, got, *others)

    monkeypatch.setattr(check, "difference", noting)
    return found


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -1] = 0
    return {"input_ids": torch.randint(3, 64, (batch, length)), "attention_mask": mask}


def bert():
    torch.manual_seed(0)
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **SIZES)).eval()


def test_the_host_computes_a_few_rows_of_a_decoders_batch(checked):
    config = transformers.LlamaConfig(num_hidden_layers=1, **SIZES)
    model = transformers.LlamaModel(config).eval()
    want = model(**(later := tokens(32, 20))).last_hidden_state
    fxsplit.accelerate(model)
    with fxsplit.record() as report:
        model(**tokens(3, 5))
        assert_close(model(**later).last_hidden_state, want, rtol=1e-4, atol=1e-4)
    assert served(report) == (2, 0)
    assert checked == [3, 2]


def test_a_loaded_encoder_that_was_warmed_up_on_one_short_batch_checks_no_request(
    checked, tmp_path
):
    with fxsplit.warm_up():
        (model := fxsplit.accelerate(bert()))(**tokens(3, 5))
    fxsplit.save(model, tmp_path / "model.fxsplit")
    fxsplit.load(loaded := bert(), tmp_path / "model.fxsplit")
    eager, checked[:] = bert(), []
    with fxsplit.record() as report:
        for shape in [(32, 9), (32, 48), (17, 200), (1, 31)]:
            call = tokens(*shape)
            assert_close(loaded(**call)[0], eager(**call)[0], rtol=1e-4, atol=1e-4)
    assert served(report) == (4, 0)
    assert not checked


def wrong_from(row):
    def wrong(x):
        return torch.cat([x[:row].tanh(), x[row:].sin()])

    return wrong


@pytest.mark.parametrize("row", [4, 20, 32])
def test_a_fault_in_the_later_rows_of_a_batch_is_caught(row):
    options = {"targets": [Swapped(wrong_from(row))]}
    fast = torch.compile(layers, backend="fxsplit", options=options, dynamic=True)
    (message,) = warnings_of(layers, fast, [torch.randn(4, 8), torch.randn(33, 8)])
    assert "The cause is aten.tanh.default" in message


class WrongWhenLarge(OpenVINO):
    def lower(self, region):
        engine = super().lower(region)
        return lambda *args: [result + (len(result) >= 32) for result in engine(*args)]


def test_a_shape_that_was_wrong_in_the_warm_up_is_checked_when_a_request_has_it():
    model, fast = perceptron(), perceptron()
    fast.load_state_dict(model.state_dict())
    fxsplit.accelerate(fast, {"targets": [WrongWhenLarge()]})
    with fxsplit.warm_up():
        fast(torch.randn(3, 8))
    assert warnings_of(model, fast, [torch.randn(17, 8)]) == []
    assert "differs from PyTorch" in warnings_of(model, fast, [torch.randn(40, 8)])[0]
