import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch

from fxsplit_backend._torch.threads import dismiss_threads, on_one_thread
from fxsplit_backend.runtime import threads
from fxsplit_backend.runtime.piece import HostPiece

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def _two_threads():
    count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(count)


def test_the_limit_is_local_to_the_call_and_its_thread():
    def counts():
        with ThreadPoolExecutor(1) as pool:
            return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()

    assert on_one_thread(counts) == (1, 2)
    with pytest.raises(ZeroDivisionError):
        on_one_thread(lambda: 1 / 0)
    assert counts() == (2, 2)


def test_dismissed_threads_come_back():
    x = torch.ones(1 << 20)
    x.sum()
    dismiss_threads()
    assert (x.sum().item(), torch.get_num_threads()) == (1 << 20, 2)


def test_a_small_host_piece_beside_an_engine_runs_on_one_thread():
    def run(self, args, run=HostPiece.run):
        counts.append(torch.get_num_threads())
        return run(self, args)

    counts, options = [], {"exclude_ops": "aten.erf"}
    fast = torch.compile(lambda x: x.sin().erf(), backend="fxsplit", options=options, dynamic=False)
    with mock.patch.object(HostPiece, "run", run):
        fast(torch.ones(4))
        fast(torch.ones(1 << 22))
    assert counts == [1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_a_large_acc_piece_starts_without_torchs_workers(monkeypatch):
    def dismiss(dismiss=threads.dismiss_threads):
        torch.ones(1 << 20).sum()  # Starts a worker.
        before = {thread.id for thread in psutil.Process().threads()}
        dismiss()
        time.sleep(0.1)  # The kernel may list a thread for a moment after it has been joined.
        ended.append(before - {thread.id for thread in psutil.Process().threads()})

    ended = []
    monkeypatch.setattr(threads, "dismiss_threads", dismiss)
    for size, count in ((512, 0), (1024, 1)):
        torch.compile(lambda x: x @ x, backend="fxsplit", dynamic=False)(torch.ones(size, size))
        assert len(ended) == count and all(ended)


def test_cuts_leave_the_thread_count_and_cause_no_recompile(mlp):
    fast = torch.compile(mlp, backend="fxsplit", options={"exclude_ops": "aten.gelu"})
    x = torch.randn(4, 64)
    fast(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fast(x), mlp(x), rtol=1e-4, atol=1e-4)
    assert torch.get_num_threads() == 2
