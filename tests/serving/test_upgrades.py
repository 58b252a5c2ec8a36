"""What `load` does with a file whose traces no longer hold."""

import collections
import copy
import dataclasses
import enum
import json
import os
import sys

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.serving import calls, replay
from fxsplit_backend.serving.made_up import MadeUpCall
from fxsplit_backend.storage import archive
from tests.spies import pieces, served


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.scale = nn.Linear(width, width), nn.Linear(width, width), 2
        self.eval()

    def forward(self, x, pool="none", note=None):
        y = self.second(self.first(x).relu()) * self.scale
        return y.mean(0) if pool == "mean" else y


def x(rows=3, width=8):
    return torch.randn(rows, width)


def assert_same(fast, plain, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), plain(*args, **kwargs), rtol=1e-4, atol=1e-5)


def assert_misses(model, *args, **kwargs):
    with pytest.raises(fxsplit.FxsplitError, match="No graph of"):
        model(*args, **kwargs)


def test_the_calls_are_compiled_inside_load_and_on_miss_holds(saved, upgraded, work):
    def typical(model):
        model(x(), note="a customer's words"), model(x(), pool="mean")
        with torch.inference_mode():
            model(torch.randn(2, 8, 3).mT)

    file = saved(Net(), typical, on_miss="raise")
    assert b"customer" not in file.read_bytes()
    with fxsplit.record() as report:
        fast, told = upgraded(Net())
    assert "fxsplit changed" in told and "3 call(s)" in told and "may compile" not in told
    assert not pieces(report)
    assert_misses(fast, torch.randn(2, 2, 2, 8))
    with work() as done, fxsplit.record() as report:
        assert_same(fast, Net(), x(5), note="other words")
        assert_same(fast, Net(), x(1), pool="mean")
        with torch.inference_mode():
            assert_same(fast, Net(), torch.randn(4, 8, 5).mT)
    assert not done
    is_compared = any("weights compared on each call" in p["notes"] for p in pieces(report))
    assert is_compared == (torch.__version__ < "2.13")
    assert [piece["notes"]["checks"] for piece in pieces(report)] == [{"new values": 1}] * 3


def test_all_of_it_survives_being_saved_again(saved, upgraded, work, file):
    saved(Net(), lambda model: model(x()), on_miss="raise")
    for again in (lambda: fxsplit.load(Net(), file), lambda: upgraded(Net())[0]):
        fxsplit.save(again(), file)
        for load in (lambda: fxsplit.load(Net(), file), lambda: upgraded(Net())[0]):
            fast = load()
            with work() as done:
                assert_same(fast, Net(), x(4))
            assert not done
            assert_misses(fast, x(), pool="mean")


def test_an_edit_of_the_code_is_compiled_inside_load(saved, work, monkeypatch):
    file = saved(Net(), lambda model: model(x()), on_miss="raise")
    monkeypatch.setattr(Net, "forward", lambda self, x: self.first(x) - 5)
    with pytest.warns(fxsplit.FxsplitWarning, match="Net.forward changed.* 1 call"):
        fast = fxsplit.load(Net(), file)
    with work() as done:
        assert_same(fast, Net(), x())
    assert not done


def test_made_up_calls_leave_the_model_and_the_generator_as_they_were(saved, upgraded):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8).train()

        def forward(self, x):
            self.last = self.norm(super().forward(x)) + torch.rand(8)
            return self.last

    saved(Counting(), lambda model: model(x()))
    model = Counting().eval()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "1 call(s)" in upgraded(model)[1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert not hasattr(model, "last") and not model.norm.training


@pytest.mark.parametrize("room", [0, 1000])
def test_a_parameter_that_a_call_writes_is_put_back_or_named(saved, upgraded, monkeypatch, room):
    class Drifting(Net):
        def forward(self, x):
            return self.first(x) + self.second.bias.add_(1)

    saved(Drifting(), lambda model: model(x()))
    monkeypatch.setattr(replay, "_MOST_COPIED", room)
    fast, told = upgraded(Drifting())
    assert torch.equal(fast.second.bias, Net().second.bias) == bool(room)
    assert ("has written to second.bias" in told) != bool(room)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_of_torchs_is_left_for_a_fork_to_wait_for(saved, upgraded):
    def count():
        return len(os.listdir("/proc/self/task"))

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        saved(Net(256), lambda model: model(x(512, 256)), targets=["eager"])
        model = Net(256)
        upgraded(model)
        before = count()
        torch.ones(1 << 20).exp()
        assert count() > before
    finally:
        torch.set_num_threads(usual)


class Keyed(Net):
    def forward(self, x, key):
        return super().forward(x) * len(key)


class Picky(Net):
    def forward(self, x, ids):
        return super().forward(x)[ids - 90]


class Branching(Net):
    def forward(self, x):
        y = self.first(x)
        return self.second(y) if x.min() < 0 else y.tanh()


def toggled(model):
    results = []
    for model.scale in (3, 2):
        results.append(model(torch.ones(3, 8).cumsum(0)))
    return results


@pytest.mark.parametrize(
    ("kind", "call", "reason"),
    [
        (Keyed, lambda m: m(torch.eye(8), "a secret"), "depends on a string"),
        (Picky, lambda m: m(torch.eye(8), torch.tensor([90, 91])), "raised IndexError"),
        (Branching, lambda m: m(-torch.eye(8)), "may depend on values"),
        (Net, toggled, "a state of the model"),
        (Net, lambda m: m(torch.eye(8), note=[None] * 30_000), "could not be described"),
    ],
)
@pytest.mark.usefixtures("waiting")
def test_a_call_that_cannot_be_made_up_may_compile_later(saved, upgraded, file, kind, call, reason):
    saved(kind(), call, on_miss="raise")
    with file.open("rb") as opened:
        assert "secret" not in json.dumps(archive.Archive(opened).header)
    fast, told = upgraded(kind())
    assert "may compile inside a later call" in told and reason in told
    fxsplit.save(fast, file)
    fast = fxsplit.load(kind(), file)
    with fxsplit.record() as report:
        torch.testing.assert_close(call(fast), call(kind()), rtol=1e-4, atol=1e-5)
    assert served(report)[0]


def test_on_miss_holds_for_what_comes_before_a_graph_break(saved, upgraded):
    saved(Branching(), lambda model: model(x()), on_miss="raise")
    assert_misses(upgraded(Branching())[0], torch.randn(2, 2, 8))


def test_such_a_call_compiles_only_once(saved, upgraded):
    saved(Keyed(), lambda model: model(x(), "a secret"), on_miss="raise")
    fast, _ = upgraded(Keyed())
    assert_same(fast, Keyed(), x(), "a secret")
    assert_misses(fast, x(), "another")


@pytest.mark.slow
def test_generate_is_compiled_inside_load(saved, upgraded, work):
    import transformers

    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes)
        return transformers.LlamaForCausalLM(config).eval()

    def chat(model, length=5):
        ids = torch.arange(3, 3 + length)[None]
        return model.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False).tolist()

    saved(make(), chat, on_miss="raise")
    fast, told = upgraded(make())
    assert "2 call(s)" in told and "may compile" not in told
    with work() as done:
        assert chat(fast, 9) == chat(make(), 9)
    assert not done


def test_a_call_of_a_part_with_a_kv_cache_is_compiled_inside_load(saved, upgraded, work):
    from transformers import DynamicCache

    class Step(Net):
        def forward(self, x, cache):
            new = self.first(x)[:, None, None]
            return self.second(cache.update(new, new, 0)[0].mean(2))

    class Outer(Net):
        def __init__(self):
            super().__init__()
            self.step = Step()

        def chat(self, length):
            cache = DynamicCache()
            cache.update(past := torch.ones(2, 1, length, 8), past + 1, 0)
            return [self.step(torch.eye(2, 8), cache) for _ in range(2)]

    saved(Outer(), lambda model: model.chat(3), on_miss="raise")
    fast, told = upgraded(Outer())
    assert "1 call(s)" in told and "may compile" not in told
    with work() as done:
        torch.testing.assert_close(fast.chat(6), Outer().chat(6))
    assert not done


@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
class TestInt8:
    @staticmethod
    def draw(rows=32):
        return x(rows, 128) * torch.linspace(0.2, 3, 128)

    def mix(self, model):
        with fxsplit.record() as report:
            model(self.draw())
        [notes] = [piece["notes"] for piece in pieces(report)]
        layers = {row["layer"]: row["precision"] for row in notes["layers"]}
        return layers, notes["precision"]["calls_calibrated"], notes

    @pytest.fixture
    def before(self, saved, file):
        options = {"precision": "int8", "on_miss": "raise", "cache_dir": None}
        saved(Net(128), lambda model: [model(self.draw()) for _ in range(4)], **options)
        layers, count, _ = self.mix(fxsplit.load(Net(128), file))
        assert count > 1 and "float" not in layers.values()
        return layers, count

    def test_the_calibration_and_the_mix_are_kept(self, before, upgraded, work, file):
        for _ in range(2):
            fast, told = upgraded(Net(128))
            assert "and calibration" in told
            fxsplit.save(fast, file)
            with work() as done:
                *now, notes = self.mix(fast)
            assert not done and tuple(now) == before
            assert sum(notes["checks"].values()) == 1 and notes["precision"]["error"] > 0

    def test_the_pieces_of_a_new_plan_take_the_calibration(self, before, upgraded):
        fast, _ = upgraded(Net(128), exclude_ops=["aten.relu"])
        with fxsplit.record() as report:
            fast(self.draw())
        notes = [piece["notes"] for piece in pieces(report) if piece["target"]]
        assert [note["precision"]["calls_calibrated"] for note in notes] == [before[1]] * 2

    def test_layers_are_found_under_other_names(self, before, file, monkeypatch):
        def forward(self, x):
            x = x + (x[:, :2] @ x[:2, :2]).sum() * 0
            return torch.addmm(x[0], x[:, :2] * 0, x[:2]) * 0 + self.second(self.first(x).relu())

        monkeypatch.setattr(Net, "forward", forward)
        with pytest.warns(fxsplit.FxsplitWarning, match="Net.forward changed"):
            assert self.mix(fxsplit.load(Net(128), file))[:2] == before

    def test_a_layer_that_is_not_found_is_named(self, before, upgraded, monkeypatch):
        monkeypatch.setattr(Net, "forward", lambda self, x: self.first(x) @ self.second.weight)
        _, told = upgraded(Net(128))
        assert "calibration of 1 layer(s) of Net, in second, matches no graph" in told
        assert "calibration has nothing for 1 layer(s)" in told


class Colour(enum.Enum):
    RED = "a private value"


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


Pair = collections.namedtuple("Pair", "left right")


def test_a_made_up_call_has_the_description_of_the_real_one():
    model, real = Net(), torch.full((4, 6), 123456.0)
    args = [real[1:, ::2], real, real, real[0].expand(2, 6), torch.zeros(0, 3), torch.tensor(7)]
    args += [Colour.RED, Slotted(real.long()), Pair(1, 2.5), (slice(1, None), torch.int8, None)]
    args += [real.numpy(), real.shape, model.first, real.device, "mean", nn.Parameter(real)]
    kwargs = {"more": collections.UserDict(note=[123456, "private", print], private=real > 0)}
    text = json.dumps(described := calls.describe(model, args, kwargs))
    assert "123456" not in text and "private" not in text
    made_up = MadeUpCall(json.loads(text), model, {})
    again = calls.describe(model, made_up.args, {})
    assert again["args"] == described["args"] and made_up.args[1] is made_up.args[2]
    assert made_up.stand_ins == 4 and len(made_up.kwargs["more"]["note"]) == 3
