import contextlib
import warnings

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.runtime import graph
from fxsplit_backend.storage import graphs
from fxsplit_backend.targets import ir_target
from tests.spies import served


@pytest.fixture(autouse=True)
def _without_gradients(no_grad):
    pass


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.fxsplit"


@pytest.fixture
def saved(file):
    """Warms a thing up with `calls`, saves it, and has Dynamo forget all about it."""

    def save(thing, calls, **options):
        with fxsplit.warm_up():
            calls(fxsplit.accelerate(thing, options))
        fxsplit.save(thing, file)
        torch.compiler.reset()
        return file

    return save


@pytest.fixture
def upgraded(monkeypatch, file):
    """Loads the file as a later fxsplit. Gives the model and the text of the warnings."""

    def load(thing, **options):
        usual = graphs.surroundings
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            patch.setattr(graphs, "surroundings", lambda e: usual(e) | {"fxsplit": "later"})
            warnings.simplefilter("always", fxsplit.FxsplitWarning)
            fxsplit.load(thing, file, options)
        told = [str(w.message) for w in caught if w.category is fxsplit.FxsplitWarning]
        return thing, " | ".join(told)

    return load


@pytest.fixture
def work(monkeypatch):
    """Its block gives the kinds of work done inside, and has to be served by engines alone."""

    @contextlib.contextmanager
    def watch():
        done, frames = set(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
        plan_after, translate = graph.plan_after, ir_target.translate
        with monkeypatch.context() as patch, fxsplit.record() as report:
            patch.setattr(graph, "plan_after", lambda *a: done.add("plan") or plan_after(*a))
            patch.setattr(ir_target, "translate", lambda m: done.add("translate") or translate(m))
            yield done
        if torch._dynamo.utils.counters["stats"]["unique_graphs"] > frames:
            done.add("trace")
        on_engine, on_host = served(report)
        assert on_engine and not on_host

    return watch
