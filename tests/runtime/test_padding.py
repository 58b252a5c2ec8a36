"""Which engine serves a call with padding, and one without."""

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.ir.rows import packing
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets.build import Engine
from tests.ir.rows import encoders
from tests.ir.rows.encoders import Encoder, batch, notes_of

pytestmark = pytest.mark.usefixtures("no_grad")
PADDED, FULL = ("1111111", "1100000", "1110000"), ("11111", "11111")


@pytest.fixture
def served(monkeypatch):
    """Calls a model, compares with eager, and gives the spec of the engine that ran."""
    specs, usual = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda e, inputs: specs.append(e.spec) or usual(e, inputs))

    def call(model, rows, tolerance=1e-4):
        inputs = batch(*rows)
        WORKER.join()
        specs.clear()
        got, want = model(*inputs), Encoder.forward(model, *inputs)
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
        return specs[0]

    return call


@pytest.mark.parametrize(("first", "second"), [(PADDED, FULL), (FULL, PADDED)])
def test_the_other_kind_of_call_gets_an_engine_of_its_own(served, first, second):
    model = fxsplit.accelerate(Encoder())
    assert served(model, first).packed == served(model, second).packed == (first is PADDED)
    for _ in range(16):
        served(model, second)
    assert served(model, PADDED).packed and not served(model, FULL).packed


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_a_warm_up_builds_both_and_a_saved_file_has_them(served, tmp_path, target, monkeypatch):
    model, twin = fxsplit.accelerate(Encoder(), {"targets": [target]}), Encoder()
    with fxsplit.warm_up():
        served(model, FULL), served(model, PADDED)
    fxsplit.save(model, tmp_path / "model")
    twin.load_state_dict(model.state_dict())
    monkeypatch.setattr("fxsplit_backend.targets.ir_target.translate", None)
    fxsplit.load(twin, tmp_path / "model", {"on_miss": "raise"})
    with fxsplit.record() as report:
        assert served(twin, PADDED).packed and not served(twin, FULL).packed
    assert notes_of(report)[0]["share_of_work_skipped"] == pytest.approx(9 / 21, abs=1e-3)


def test_a_packed_engine_that_is_wrong_gives_way_to_the_plain_one(served, monkeypatch):
    usual = packing.Packer._unpack
    monkeypatch.setattr(packing.Packer, "_unpack", lambda *args: usual(*args) * 2)
    model = fxsplit.accelerate(Encoder())
    with pytest.warns(fxsplit.FxsplitWarning, match="the one for padded calls differs"):
        served(model, PADDED)
    assert not any(served(model, PADDED).packed for _ in range(3))


@pytest.mark.filterwarnings("ignore:.*no VNNI")
def test_padding_does_not_skew_a_calibration(served, monkeypatch):
    monkeypatch.setattr(encoders, "WIDTH", 64)
    model = Encoder()
    model.norm = torch.nn.Identity()
    model.table.weight.data[0] = 500
    fxsplit.accelerate(model, {"precision": "int8", "tolerance": 0.2})
    rows = [row * 4 for row in PADDED]
    with fxsplit.warm_up():
        for given in (FULL, rows, rows, rows):
            served(model, given)
    padded, full = served(model, rows, 0.2), served(model, FULL, 0.2)
    assert padded.packed and not full.packed and padded.mix is full.mix
    assert padded.mix.recipes and max(r.high.max() for r in padded.mix.ranges.values()) < 50


def test_ids_count_as_padded_only_if_the_paddings_id_is_among_them():
    model = Encoder()
    fast = torch.compile(lambda ids: model(ids, ids != 0), backend="fxsplit")
    with fxsplit.record() as report:
        fast(batch(*["1111111"] * 3)[0])
        assert not notes_of(report)
        for _ in range(5):
            torch.testing.assert_close(fast(ids := batch(*PADDED)[0]), model(ids, ids != 0))
            WORKER.join()
    assert notes_of(report)[0]["share_of_work_skipped"] > 0.4
