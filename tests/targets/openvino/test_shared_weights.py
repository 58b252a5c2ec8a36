import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import FxsplitWarning, _torch
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.targets.openvino import shared, winograd

on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
pytestmark = [
    pytest.mark.skipif(not on_x86, reason="shares only on x86"),
    pytest.mark.usefixtures("no_grad"),
]
seeded = settings(max_examples=8, deadline=None, derandomize=True, database=None)


class Watched(OpenVINO):
    """Keeps the arrays that each compiled model shares, and the operations that it has."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.shared, self.ops = [], []

    def compile(self, program, entry):
        session = super().compile(program, entry)
        self.shared.append([value.attrs["array"] for value in program.shared()])
        self.ops.append([value.op for value in program.values()])
        return session

    def addresses(self):
        return [[array.ctypes.data for array in arrays] for arrays in self.shared]


def serve(model, inputs, dynamic=None, target=None, **options):
    """Each call must run on the engine and equal eager's."""
    torch.compiler.reset()
    target = target or Watched()
    options = {"targets": [target], "verify": False, "cache_dir": None, **options}
    fast = torch.compile(model.eval(), backend="fxsplit", dynamic=dynamic, options=options)
    with fxsplit.record() as report, torch.no_grad():
        for x in inputs:
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, equal_nan=True)
    calls = [piece["calls"] for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    assert sum(count["engine"] for count in calls) == len(inputs)
    return target


def test_all_graphs_of_a_model_read_one_copy():
    model = nn.Sequential(nn.Embedding(200, 512), nn.Linear(512, 576), nn.Linear(576, 1001))
    target = serve(model, [torch.randint(200, s) for s in [(2, 5), (3, 7), (1, 4), (2, 5), (6,)]])
    first, *others = target.addresses()
    assert len(first) == 2 and others == [first] * 3


def test_a_frozen_table_is_read_where_it_is():
    model = nn.Sequential(nn.Embedding(512, 512), nn.Linear(512, 512))
    model[1].weight = model[0].weight
    [shared] = serve(model, [torch.randint(200, (2, 5))]).addresses()
    assert _torch.address(model[0].weight) in shared


@seeded
@given(st.integers(512, 700), st.integers(512, 800), st.integers(1, 70), st.booleans())
def test_panels_equal_eager_at_any_size(depth, columns, rows, transposed):
    model, x = nn.Linear(depth, columns), torch.randn(rows + 2, depth)
    if transposed:
        model.weight.data = model.weight.data.T.contiguous().T
    x[0, 0], x[1, 1] = torch.nan, -torch.inf
    assert len(serve(model, [x]).shared[0]) == 1


def test_narrow_layers_are_shared_from_the_third_engine_on():
    target = serve(nn.Linear(256, 256), [torch.randn(n, 256) for n in range(1, 5)], dynamic=False)
    assert list(map(len, target.shared)) == [0, 0, 1, 1]
    assert target.addresses()[2] == target.addresses()[3]


def test_a_changed_weight_is_packed_anew_and_the_others_are_not():
    model, x = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), torch.randn(3, 512)
    target = serve(model, [x])
    model[1].weight.data[5, 7] += 1
    before, after = serve(model, [x], target=target).addresses()
    assert before[0] == after[0] and before[1] != after[1]


def test_the_copy_goes_with_its_last_engine():
    torch.manual_seed(2)
    before = set(shared._packed)
    target = serve(nn.Linear(512, 512), [torch.randn(3, 512)])
    assert len(set(shared._packed) - before) == 1
    target.shared.clear()
    torch.compiler.reset()
    gc.collect()
    assert set(shared._packed) <= before


def test_a_weight_that_stays_keeps_no_other_alive():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    [[stays, _]] = serve(model, [torch.randn(3, 512)]).shared
    assert stays.base.nbytes < 1.1 * stays.nbytes


def test_sharing_can_be_turned_off():
    target = serve(nn.Linear(512, 512), [torch.randn(3, 512)], target=Watched(share_weights=False))
    assert target.shared == [[]]


def test_packed_weights_come_from_the_cache_unless_they_are_damaged(tmp_path):
    torch.manual_seed(1)  # A weight that an earlier test's engine still has would not be packed.
    model, x = nn.Linear(512, 512), torch.randn(3, 512)

    def is_mapped():
        target = serve(model, [x], cache_dir=tmp_path)
        [[array]] = target.shared
        mapped = hasattr(array.base, "filename")
        target.shared.clear()
        torch.compiler.reset()
        gc.collect()
        return mapped

    assert [is_mapped(), is_mapped()] == [False, True]
    [entry] = [path for path in tmp_path.iterdir() if path.stat().st_size > 512 * 512 * 4]
    entry.write_bytes(b"\x7f" * 64 + entry.read_bytes()[64:])
    with pytest.warns(FxsplitWarning, match="cannot be used"):
        assert not is_mapped()
    assert is_mapped()


def convolutions(channels, filters, padding):
    norm = nn.BatchNorm2d(filters)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    wide = nn.Conv2d(channels, filters, 3, padding=padding)
    return nn.Sequential(wide, norm, nn.ReLU(), nn.Conv2d(filters, 4, 1))


@seeded
@given(
    st.sampled_from([128, 131]),
    st.sampled_from([128, 192]),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.tuples(st.integers(26, 33), st.integers(26, 33)),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_winograd_equals_eager_at_any_size(channels, filters, padding, size, layout):
    x = torch.randn(2, channels, *size).contiguous(memory_format=layout)
    [ops] = serve(convolutions(channels, filters, padding), [x]).ops
    assert ops.count("conv") == 1


def test_winograd_serves_a_batch_that_changes():
    inputs = [torch.randn(batch, 128, 23, 28) for batch in (2, 5, 3)]
    target = serve(convolutions(128, 128, 1), inputs)
    assert [ops.count("conv") for ops in target.ops] == [1, 1]


def with_a_fill_value(x):
    return torch.where(torch.arange(x.shape[-1]) < 9, -1e4, x)


def test_a_fill_value_in_the_first_call_has_the_plain_method_built():
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.ReLU6(), nn.ZeroPad2d((-9, 0, 0, 0)))
    target = serve(model, [with_a_fill_value(torch.randn(2, 128, 28, 28))])
    assert ["conv" in ops for ops in target.ops] == [False, True]


class Spike(nn.Module):
    """One pixel grows large inside the piece, from arguments that are all small."""

    def forward(self, x):
        return x * torch.where(x[:, :1] == 7, 1e7, 1.0)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
@pytest.mark.usefixtures("waiting")
def test_a_value_that_grows_large_inside_leaves_its_neighbours_exact(scale):
    conv = nn.Conv2d(128, 128, 3, padding=1, bias=False)
    conv.weight.data *= scale
    model, target = nn.Sequential(Spike(), conv).eval(), Watched()
    fast = torch.compile(model, backend="fxsplit", options={"targets": [target], "verify": False})
    with fxsplit.record() as report:
        fast(x := torch.randn(2, 128, 28, 28))
        assert ["conv" in ops for ops in target.ops] == [False]
        x[0, 0, 8, 8] = 7
        beside = (0, slice(None), slice(10, 12))
        for _ in range(2):
            torch.testing.assert_close(fast(x)[beside], model(x)[beside], rtol=0, atol=1e-5 * scale)
    [piece] = report.to_dict()["graphs"][0]["pieces"]
    assert piece["calls"]["engine"] == 3 and len(target.ops) == 2
    assert "Winograd" in piece["notes"]["rebuilt"]


def test_a_batch_that_changes_is_judged_by_its_first_size(monkeypatch):
    monkeypatch.setattr(winograd, "_MOST_ELEMENTS", 1 << 20)
    inputs = [torch.randn(batch, 128, 28, 28) for batch in (2, 9)]
    target = serve(convolutions(128, 128, 1), inputs)
    assert [ops.count("conv") for ops in target.ops] == [1, 2]


def test_a_batch_whose_tiles_the_engine_cannot_count_is_left_to_the_host(monkeypatch):
    monkeypatch.setattr(winograd, "_MOST_ROWS", (1 << 19) // winograd.WIDTH)
    model = convolutions(128, 128, 1).eval()
    fast = torch.compile(model, backend="fxsplit")
    for batch in (2, 3):
        fast(torch.randn(batch, 128, 28, 28))
    with pytest.warns(FxsplitWarning, match="a batch is larger than 4"):
        torch.testing.assert_close(fast(x := torch.randn(5, 128, 28, 28)), model(x))


def test_a_nan_stays_in_its_own_windows():
    x = torch.randn(2, 128, 28, 28)
    x[0, 0, 9, 9] = torch.nan
    assert "conv" in serve(nn.Conv2d(128, 128, 3), [x]).ops[-1]

    model = convolutions(128, 128, 1).eval()
    fast = torch.compile(model, backend="fxsplit")
    fast(x.nan_to_num())
    with pytest.warns(FxsplitWarning, match="an input of a convolution is NaN"):
        result = fast(x)
    torch.testing.assert_close(result, model(x), equal_nan=True)
