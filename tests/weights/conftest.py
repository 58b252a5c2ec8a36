import pytest

from fxsplit_backend.weights import samples, snapshot


@pytest.fixture(autouse=True)
def _marks_count_at_once(monkeypatch):
    """Or a thread that another test left behind would have every weight compared."""
    monkeypatch.setattr(snapshot, "SETTLING_SECONDS", 0)


@pytest.fixture(autouse=True)
def _an_engine_serves_each_change(waiting):
    """PyTorch would serve meanwhile, and so hide a stale engine."""


@pytest.fixture
def no_samples(monkeypatch):
    """They cover most of a small weight, and would hide a write that the marks had missed."""
    monkeypatch.setattr(samples.Samples, "changed", lambda samples: set())


@pytest.fixture
def digests(monkeypatch):
    """The size of each weight that has been read to see whether it changed."""
    sizes, digest = [], snapshot._digest
    monkeypatch.setattr(snapshot, "_digest", lambda w: sizes.append(w.numel()) or digest(w))
    return sizes
