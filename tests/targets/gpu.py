"""What the tests that need a GPU share. `python -m benchmarks.cuda` runs them."""

import contextlib

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.testing.suite import engine_calls

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


def compiled(program, target, dynamic=None, **options):
    """With no first-call check and no fallback, so that nothing hides a fault."""
    options = {"targets": [target], "verify": False, "on_error": "raise", **options}
    return torch.compile(program, backend="fxsplit", dynamic=dynamic, options=options)


@contextlib.contextmanager
def on_the_engine():
    with torch.no_grad(), fxsplit.record() as report:
        yield
    assert engine_calls(report)


def keep_the_stream_busy():
    """Work that is queued on another stream meanwhile would overtake what follows on this one."""
    torch.cuda._sleep(200_000_000)
