"""Each guard that is relaxed on purpose leaves the results as eager's."""

import pkgutil
from pathlib import Path

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.frontend.guards.relaxed import RELAXATIONS
from tests.frontend.guards.models import Model, X, assert_right, warm


@pytest.mark.parametrize("relaxation", RELAXATIONS, ids=lambda each: each.test)
def test_each_relaxation_names_its_code_and_its_test(relaxation):
    assert callable(pkgutil.resolve_name(f"fxsplit_backend.{relaxation.where}"))
    tests = Path(__file__).parents[2].rglob("test_*.py")
    assert any(f"def {relaxation.test}(" in path.read_text(encoding="utf-8") for path in tests)


@pytest.mark.parametrize("traced_in_it", [False, True])
def test_inference_mode_shares_the_trace_of_no_grad(saved, traced_in_it):
    modes = [torch.no_grad, torch.inference_mode][:: -1 if traced_in_it else 1]
    with modes[0]():
        file = saved(traced := Model(), lambda model: model(X.clone()), on_miss="raise")
    with modes[1]():
        other = X.clone()
        for model in (traced, fxsplit.load(Model(), file)):
            assert_right(model, x=other)
            assert model(other).is_inference() != traced_in_it
    assert_right(traced, x=other)


@pytest.mark.parametrize(
    "ask", [lambda y: torch.is_inference_mode_enabled(), lambda y: y.is_inference()]
)
def test_a_model_that_asks_for_inference_mode_gets_the_answer(ask):
    model = warm(Model(lambda m, y: y + 1 if ask(y) else y))
    with torch.inference_mode():
        assert_right(model)


def test_the_number_of_threads_may_change():
    plain, asking = warm(Model(), on_miss="raise"), Model(lambda m, y: y * torch.get_num_threads())
    warm(asking)
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        assert_right(plain)
        assert_right(asking)
    finally:
        torch.set_num_threads(before)


class Registry(dict):
    def entry(self, key):
        return super().get(key)


BY_CLASS = {}


@pytest.fixture(params=[dict, Registry])
def registry(request, monkeypatch):
    monkeypatch.setitem(globals(), "BY_CLASS", request.param({str: {"a": 7}, Model: {"a": 2}}))
    return BY_CLASS


def _looks_up(model, y):
    return y * sum(BY_CLASS[Model].values())


def test_a_registry_that_is_only_looked_up_may_change_elsewhere(registry, saved):
    file = saved(traced := Model(_looks_up), lambda model: model(X), on_miss="raise")
    del registry[str]
    registry.update({int: {}, float: {}})
    for model in (traced, loaded := fxsplit.load(Model(_looks_up), file)):
        assert_right(model)
    registry[Model]["a"] = 3
    for model in (traced, loaded):
        with pytest.raises(fxsplit.FxsplitError, match="is 3, and was 2"):
            model(X)


@pytest.mark.parametrize(
    "read",
    [
        lambda: len(BY_CLASS),
        lambda: sum(entry["a"] for entry in BY_CLASS.values()),
        lambda: sum(1 for _ in BY_CLASS),
        lambda: int in BY_CLASS,
        lambda: BY_CLASS.get(int, {"a": 0})["a"],
        lambda: len({**BY_CLASS}),
        lambda: len(BY_CLASS.keys()),
    ],
)
def test_a_registry_that_is_read_in_another_way_may_not(registry, read):
    model = warm(Model(lambda m, y: y * BY_CLASS[Model]["a"] + read()))
    registry[int] = {"a": 5}
    assert_right(model)


def test_a_mark_on_a_weight_changes_no_result():
    model = warm(Model())
    torch._dynamo.maybe_mark_dynamic(model.a.weight, 0)
    assert_right(model)
