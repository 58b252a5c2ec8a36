"""`accelerate`'s `mode` and `dynamic`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import fxsplit_backend as fxsplit
from fxsplit_backend.serving.modules import accelerator_of
from fxsplit_backend.targets import OpenVINO
from tests.spies import assert_equals_eager, perceptron, pieces, served

SIZES = [(16, 16), (12, 20), (20, 12), (17, 23), (9, 9)]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.inner = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, 2, 1)

    def forward(self, x):
        skip = functional.max_pool2d(self.down(x).relu(), 3, 2, 1, ceil_mode=True)
        return skip + functional.interpolate(self.inner(skip), skip.shape[2:], mode="bilinear")


class Patches(nn.Module):
    """A vision transformer's first layer, with positions that are interpolated."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 8, 4, 4))
        self.first = nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, x):
        patches = self.embed(x)
        patches = patches + functional.interpolate(self.positions, patches.shape[2:])
        tokens = torch.cat([self.first, patches.flatten(2).mT], 1)
        heads = tokens.view(*tokens.shape[:2], 2, 4).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads)
        return attended.transpose(1, 2).reshape(tokens.shape).tanh()


def spectrogram_encoder():
    """Its frequencies become channels, so it takes only a height of 11 or 12."""
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Flatten(1, 2), nn.Conv1d(20, 4, 3))


class Resize(nn.Conv2d):
    def forward(self, x, size):
        return functional.interpolate(super().forward(x), size)


def pair(model, *options, **settings):
    plain = copy.deepcopy(model.eval())
    return fxsplit.accelerate(model, *options, **settings), plain


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(UNet, SIZES), (Patches, SIZES), (spectrogram_encoder, [(12, 12), (11, 31), (12, 9)])],
)
def test_with_dynamic_one_piece_serves_every_height_and_width(make, sizes):
    models = pair(make(), dynamic=True)
    with fxsplit.record() as report:
        for size in sizes:
            assert_equals_eager(*models, torch.randn(1, 3, *size))
    assert len(pieces(report)) == 1 and served(report) == (len(sizes), 0)


def test_with_dynamic_a_size_may_be_an_argument():
    models = pair(Resize(3, 4, 1), dynamic=True)
    with fxsplit.record() as report:
        for size in SIZES:
            assert_equals_eager(*models, torch.randn(1, 3, *size), (size[1] + 1, 16))
    assert len(pieces(report)) == 1 and served(report) == (len(SIZES), 0)


class FixedShapesOnly(OpenVINO):
    def refusal(self, node):
        is_fixed = all(type(size) is int for size in node.meta["val"].shape)
        return super().refusal(node) if is_fixed else "it needs fixed shapes"


def test_without_dynamic_a_target_that_needs_fixed_shapes_serves_each():
    models = pair(perceptron(), {"targets": [FixedShapesOnly()]}, dynamic=False)
    with fxsplit.record() as report:
        for rows in (2, 3, 4, 2):
            assert_equals_eager(*models, torch.randn(rows, 8))
    assert len(pieces(report)) == 3 and served(report) == (4, 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_settings_last_through_copies_files_and_upgrades(dynamic, file, upgraded, work):
    model, plain = pair(
        nn.Conv2d(3, 4, 3), {"on_miss": "raise"}, mode="reduce-overhead", dynamic=dynamic
    )
    twin = copy.deepcopy(model)
    with fxsplit.warm_up():
        twin(torch.randn(1, 3, 8, 8))
    fxsplit.save(twin, file)
    loaded, (replayed, _) = fxsplit.load(copy.deepcopy(plain), file), upgraded(copy.deepcopy(plain))
    for each in (fxsplit.accelerate(twin), copy.copy(twin), loaded, replayed):
        assert accelerator_of(each).options.mode == "reduce-overhead"
        assert accelerator_of(each).settings.dynamic is dynamic
        with work() as done:
            assert_equals_eager(each, plain, torch.randn((2, 3, 7, 9) if dynamic else (1, 3, 8, 8)))
        assert not done
        if not dynamic:
            with pytest.raises(fxsplit.FxsplitError, match="No graph of Conv2d fits"):
                each(torch.randn(2, 3, 8, 8))


def test_a_second_call_keeps_what_it_leaves_out():
    model = fxsplit.accelerate(perceptron(), {"verify": False}, dynamic=False)
    first = accelerator_of(model)
    assert accelerator_of(fxsplit.accelerate(model, mode="default", dynamic=False)) is first
    second = accelerator_of(fxsplit.accelerate(model, mode="max-autotune"))
    assert second.options.autotune and not second.options.verify
    assert second.settings.dynamic is False
    assert accelerator_of(fxsplit.accelerate(model, dynamic=True)).settings.dynamic is True


def test_max_autotune_times_the_candidates():
    options = {"targets": ["openvino", "onnxruntime"], "cache_dir": None, "require_full": True}
    models = pair(perceptron(), options, mode="max-autotune")
    with fxsplit.warm_up():
        assert_equals_eager(*models, torch.randn(2, 8))
    with fxsplit.record() as report:
        assert_equals_eager(*models, torch.randn(3, 8))
    assert served(report) == (1, 0)
    assert set(pieces(report)[0]["notes"]["autotune"]["microseconds"]) == set(options["targets"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dynamic": "yes"}, "True, False or None, not 'yes'"),
        ({"dynamic": 1}, "True, False or None, not 1"),
        ({"mode": "max_autotune"}, "no mode 'max_autotune'"),
        ({"mode": {"verify": False}}, "no mode"),
        ({"options": "max-autotune"}, "must be a dict"),
    ],
)
def test_a_bad_setting_is_an_error_that_changes_nothing(settings, message):
    before = accelerator_of(model := fxsplit.accelerate(perceptron(), dynamic=True))
    with pytest.raises(ValueError, match=message):
        fxsplit.accelerate(model, **settings)
    assert accelerator_of(model) is before
