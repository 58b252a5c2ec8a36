import copy
import gc
import inspect
import io
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import backend
from fxsplit_backend._torch.sizes_from_one import has_sizes_from_one
from tests.spies import Spy, perceptron, pieces, served


def pair(model, **options):
    """The model accelerated, and a plain copy."""
    plain = copy.deepcopy(model)
    return fxsplit.accelerate(model, options), plain


def assert_same(fast, plain, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), plain(*args, **kwargs), rtol=1e-4, atol=1e-5)


class Searcher(nn.Module):
    """Its method goes past `forward`."""

    def __init__(self):
        super().__init__()
        self.encoder = perceptron()

    def forward(self, x, scale=1.0):
        return self.encoder(x) * scale

    def best(self, x):
        return int(self.encoder(x).sum(1).argmax())


def test_one_graph_serves_every_batch_and_length(work):
    fast, plain = pair(perceptron())
    assert_same(fast, plain, torch.randn(1, 5, 8))
    with work() as done:
        for shape in [(3, 2, 8), (1, 1, 8), (8, 8, 8), (2, 1, 8)]:
            assert_same(fast, plain, torch.randn(shape))
    assert not done


@pytest.mark.parametrize("first", [1, 4])
def test_one_graph_serves_every_batch_of_images(work, first):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1), nn.MaxPool2d(2)
    fast, plain = pair(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval())
    fast(torch.randn(first, 3, 8, 8))
    with work() as done:
        for batch in (1, 2, 17):
            assert_same(fast, plain, torch.randn(batch, 3, 8, 8))
    assert not done


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze() * 2,
        lambda x: x.squeeze(0).sum(0),
        lambda x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda x: x[1:].sum(0),
        lambda x: x.t().contiguous().view(-1) * 2,
        lambda x: x @ x.t() + x[:, :1],
        lambda x: (x * 2).t().reshape(-1, x.shape[0]),
    ],
)
@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
@pytest.mark.filterwarnings("ignore:.*left a call to the host")
def test_a_size_of_one_keeps_its_meaning(function, batches):
    model = perceptron()
    model.append(type("Last", (nn.Module,), {"forward": lambda self, x: function(x)})())
    fast, plain = pair(model)
    for batch in (*batches, 2):
        assert_same(fast, plain, torch.randn(batch, 8))


def test_a_method_that_goes_past_forward_is_compiled(work):
    fast, plain = pair(Searcher().eval())
    x = torch.randn(5, 8)
    with work():
        assert fast.best(x) == plain.best(x)


def test_the_models_of_a_plain_object_are_found(work):
    holder = SimpleNamespace(stages=[perceptron()], heads={"first": perceptron()}, name="x")
    assert fxsplit.accelerate(holder) is holder
    for model in (holder.stages[0], holder.heads["first"]):
        with work():
            model(torch.randn(2, 8))


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        ("a name", "in a str"),
        (nn.Linear, "the class Linear"),
        (lambda x: x, "use torch.compile"),
        (perceptron().forward, "Pass the Sequential itself"),
    ],
)
def test_a_thing_with_no_module_is_an_error(thing, message):
    with pytest.raises(TypeError, match=message):
        fxsplit.accelerate(thing)


def test_bad_options_leave_the_model_as_it_was():
    model = perceptron()
    with pytest.raises(ValueError, match="on_miss"):
        fxsplit.accelerate(model, {"on_miss": "skip"})
    assert "forward" not in vars(model)


def test_a_second_call_changes_nothing(work):
    model = fxsplit.accelerate(perceptron())
    model(x := torch.randn(2, 8))
    with work() as done:
        fxsplit.accelerate(model)(x)
    assert not done


def test_a_second_call_with_other_options_takes_them():
    model = fxsplit.accelerate(perceptron())
    model(x := torch.randn(2, 8))
    with fxsplit.record() as report:
        fxsplit.accelerate(model, {"targets": ["onnxruntime"]})(x)
    assert [piece["target"] for piece in pieces(report)] == ["onnxruntime"]


def test_it_keeps_its_class_its_keys_and_its_signature():
    fast, plain = pair(Searcher())
    assert type(fast) is Searcher and list(fast.state_dict()) == list(plain.state_dict())
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)


def test_a_copy_is_fast_and_has_its_own_weights(work):
    fast, plain = pair(Searcher().eval())
    fast(x := torch.randn(2, 8))
    twin = copy.deepcopy(fast)
    twin.encoder[0].weight.mul_(2)
    assert_same(fast, plain, x)
    plain.encoder[0].weight.mul_(2)
    for call in (lambda model: model(x), lambda model: model.encoder(x)):
        with work():
            torch.testing.assert_close(call(twin), call(plain))


def test_a_pickled_model_is_a_plain_one():
    fast, plain = pair(Searcher().eval())
    fast(x := torch.randn(2, 8))
    torch.save(fast, buffer := io.BytesIO())
    assert b"fxsplit" not in buffer.getvalue()
    assert_same(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False), plain, x)


@pytest.mark.usefixtures("waiting")
def test_it_trains_and_then_serves_the_new_weights(work):
    models = fast, plain = pair(perceptron())
    fast(x := torch.randn(4, 8))
    for model in models:
        with torch.enable_grad():
            model.train()(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.eval()
    with work():
        assert_same(fast, plain, x)


def test_a_call_with_gradients_in_eval_says_that_it_is_eager():
    with torch.enable_grad(), pytest.warns(fxsplit.FxsplitWarning, match="under torch.no_grad"):
        assert fxsplit.accelerate(perceptron())(torch.randn(2, 8)).requires_grad


def test_it_can_be_compiled_and_exported_again():
    fast, plain = pair(Searcher().eval())
    x = torch.randn(2, 8)
    assert_same(torch.compile(fast, backend="eager", fullgraph=True), plain, x)
    assert_same(torch.export.export(fast, (x,)).module(), plain, x)


def test_many_models_of_one_class_share_no_limit(work):
    with torch._dynamo.config.patch(recompile_limit=2):
        for width in range(5, 9):
            with work():
                fxsplit.accelerate(perceptron(width))(torch.randn(2, 8))


class Modes(torch.nn.Linear):
    def forward(self, x, mode):
        return super().forward(x) * len(mode)


def test_a_model_gets_more_than_eight_graphs_and_the_last_is_told_of():
    model, x = fxsplit.accelerate(Modes(8, 8).eval()), torch.randn(2, 8)
    with fxsplit.record() as report:
        for length in range(1, 11):
            model(x, "a" * length)
    assert len(report.to_dict()["graphs"]) == 10
    with torch._dynamo.config.patch(recompile_limit=10), pytest.warns(match="has 10 graphs"):
        model(x, "other")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_deleted_model_is_freed(saved, is_loaded):
    x = torch.randn(2, 8)
    if is_loaded:
        model = fxsplit.load(Searcher().eval(), saved(Searcher().eval(), lambda m: m(x)))
    else:
        model = fxsplit.accelerate(Searcher().eval())
    model(x)
    weight = weakref.ref(model.encoder[0].weight)
    del model
    gc.collect()
    gc.collect()
    assert weight() is None


def test_a_change_to_a_closure_is_noticed():
    def hook(module, args, result):
        return result * factor

    factor, (fast, plain) = 2, pair(Searcher().eval())
    for model in (fast, plain):
        model.encoder.register_forward_hook(hook)
    for factor in (2, 3, 4):  # noqa: B007
        assert_same(fast, plain, torch.randn(2, 8))


FACTORS = {}


def test_a_change_to_a_global_dict_that_is_iterated_is_noticed(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            return sum((x * factor for factor in FACTORS.values()), x)

    fast, plain = pair(Scaled())
    for key, factor in [("a", 2.0), ("a", 5.0), ("b", 3.0)]:
        monkeypatch.setitem(FACTORS, key, factor)
        assert_same(fast, plain, torch.randn(2, 8))


class TestMisses:
    @pytest.fixture
    def warm(self):
        def make(on_miss):
            fast, plain = pair(Searcher().eval(), on_miss=on_miss)
            with fxsplit.warm_up():
                fast(torch.randn(2, 8))
            return fast, plain

        return make

    def test_each_kind_is_one_warning_that_says_how_the_call_differs(self, warm):
        fast, plain = warm("eager")
        with warnings.catch_warnings(record=True) as caught, fxsplit.record() as report:
            warnings.simplefilter("always")
            for size in (3, 4):
                assert_same(fast, plain, torch.randn(size, 2, 8))
                assert_same(fast, plain, torch.randn(size, 8), scale=size)
        messages = [str(warning.message) for warning in caught]
        assert len(messages) == 2 and "x has 3 axes" in messages[0] and "scale" in messages[1]
        assert not pieces(report)

    def test_a_miss_leaves_the_graphs_in_service(self, warm, work):
        fast, plain = warm("eager")
        with pytest.warns(fxsplit.FxsplitWarning, match="runs in eager"):
            fast(torch.randn(3, 2, 8))
        with work() as done:
            assert_same(fast, plain, torch.randn(7, 8))
        assert not done

    def test_a_later_warm_up_compiles_what_missed(self, warm, work):
        fast, _ = warm("raise")
        x = torch.randn(3, 2, 8)
        with pytest.raises(fxsplit.FxsplitError, match="No graph of Searcher fits"):
            fast(x)
        with fxsplit.warm_up():
            fast(x)
        with work() as done:
            fast(x)
        assert not done

    def test_inference_mode_and_other_threads_are_no_miss(self, warm, work):
        fast, _ = warm("raise")
        start = threading.Barrier(4)

        @torch.inference_mode()
        def request(size):
            start.wait()
            return fast(torch.randn(size, 8)).shape[0]

        with work() as done, ThreadPoolExecutor(4) as pool:
            assert list(pool.map(request, range(1, 5))) == [1, 2, 3, 4]
        assert not done


class TestWarmUp:
    @pytest.mark.parametrize("is_plain", [False, True])
    def test_nothing_is_left_to_build_after_a_fault(self, work, is_plain):
        class NoTanh(Spy):
            def lower(self, region):
                if "tanh" in region.module.code:
                    raise RuntimeError("no tanh")
                return super().lower(region)

        model, x, options = perceptron(), torch.randn(2, 8), {"targets": [NoTanh()]}
        if is_plain:
            fast = torch.compile(model, backend="fxsplit", options=options)
        else:
            fast = fxsplit.accelerate(model, options)
        with pytest.warns(fxsplit.FxsplitWarning, match="no tanh"), fxsplit.warm_up():
            fast(x)
        with work() as done:
            fast(x)
        assert not done

    def test_it_mutates_and_draws_no_more_than_its_calls_do(self):
        class Counting(nn.Linear):
            def forward(self, x):
                self.calls.add_(1)
                return super().forward(x + torch.rand_like(x)).tanh()

        model = Counting(8, 8)
        model.register_buffer("calls", torch.zeros(()))
        states = []
        for each in pair(model):
            torch.manual_seed(0)
            with fxsplit.warm_up():
                each(torch.ones(2, 8))
            states.append((each.calls, torch.rand(())))
        assert states[0] == states[1]

    def test_a_hot_shape_gets_an_engine_if_that_is_faster(self, monkeypatch):
        monkeypatch.setattr("fxsplit_backend.tuning.timer.MARGIN", 0)
        fast, plain = pair(perceptron())
        with fxsplit.warm_up():
            for size in (4, 4, 4, 3):
                fast(torch.randn(size, 8))
        with fxsplit.record() as report:
            for size in (4, 5):
                assert_same(fast, plain, torch.randn(size, 8))
        assert pieces(report)[0]["notes"]["fixed shapes"] == [[4]] and served(report) == (2, 0)


def test_torchs_stance_of_eager_is_obeyed():
    fast, plain = pair(Searcher().eval())
    with fxsplit.record() as report:
        for stance in ("default", "default", "force_eager"):
            with torch.compiler.set_stance(stance):
                assert_same(fast, plain, torch.randn(2, 8))
    assert served(report) == (2, 0)


@pytest.mark.parametrize("view", [torch.t, lambda w: w[:3]])
def test_a_weight_that_becomes_a_view_of_itself_is_seen(view):
    models = pair(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8, bias=False)).eval())
    assert_same(*models, x := torch.randn(4, 8))
    for model in models:
        model[2].weight.data = view(model[2].weight.data)
    assert_same(*models, x)


def test_a_frozen_model_has_second_derivatives_for_its_input():
    x, found = torch.randn(4, 8, requires_grad=True), []
    for model in pair(perceptron().requires_grad_(False)):
        with torch.enable_grad():
            [slope] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            found += torch.autograd.grad(slope.square().sum(), x)
    torch.testing.assert_close(*found)


def test_forward_can_be_wrapped_before_and_after(work):
    def wrap(model):
        inner = model.forward
        model.forward = lambda x: inner(x) * 2

    model, x = perceptron(), torch.randn(4, 8)
    want = model(x)
    for factor in (4, 16):
        wrap(model)
        wrap(fxsplit.accelerate(model))
        with work():
            torch.testing.assert_close(model(x), want * factor, rtol=1e-4, atol=1e-4)


def test_slices_are_right_on_either_side_of_their_bounds():
    class Ends(nn.Module):
        def forward(self, x, count):
            return x[:, :5].tanh(), x[:, -4:].tanh(), x[:, :count].tanh(), x[:, -count:].tanh()

    fast = fxsplit.accelerate(Ends())
    with fxsplit.record() as report:
        for length, count in [(8, 3), (9, 2), (3, 2), (7, 9), (2, 2), (6, -2), (12, 12)]:
            x = torch.randn(2, length, 3)
            torch.testing.assert_close(fast(x, count), Ends()(x, count))
    assert served(report) == (7, 0)


@pytest.mark.parametrize("first", [(1, 1), (3, 1), (3, 3)])
def test_attentions_mask_may_be_for_each_row_or_for_all(first):
    class Attends(nn.Module):
        def forward(self, x, mask):
            return nn.functional.scaled_dot_product_attention(x, x, x, mask)

    fast = fxsplit.accelerate(Attends())
    with fxsplit.record() as report:
        for rows, masks in [first, (2, 1), (1, 1), (4, 4), (5, 1), (2, 2)]:
            assert_same(fast, Attends(), torch.randn(rows, 2, 6, 8), torch.randn(masks, 1, 6, 6))
    assert served(report) == (6, 0)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace an empty split")
@pytest.mark.parametrize("batches", [(4, 0), (0, 4), (1, 0, 3)])
@pytest.mark.parametrize(
    "function", [lambda y: y.split(2)[0], lambda y: y.chunk(2)[-1], lambda y: y.split(2, 1)[0]]
)
@pytest.mark.filterwarnings("ignore:.*left a call to the host")
def test_a_batch_of_zero_gives_an_empty_result(batches, function):
    model = perceptron()
    model.append(type("Last", (nn.Module,), {"forward": lambda self, x: function(x)})())
    fast, plain = pair(model)
    for batch in batches:
        assert_same(fast, plain, torch.randn(batch, 8))


@pytest.mark.parametrize("error", [AssertionError, RuntimeError, KeyError])
def test_the_ordinary_trace_is_tried_where_that_for_all_shapes_fails(monkeypatch, work, error):
    def failing(graph):
        if has_sizes_from_one():
            raise error

    monkeypatch.setattr(backend, "settle_small_sizes", failing)
    with work():
        assert_same(*pair(perceptron()), torch.randn(3, 8))
