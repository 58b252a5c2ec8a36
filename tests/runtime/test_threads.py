from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxsplit_backend._torch.state import dismiss_threads, on_one_thread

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

    with on_one_thread():
        assert counts() == (1, 2)
    with pytest.raises(KeyError), on_one_thread():
        raise KeyError
    assert counts() == (2, 2)


def test_dismissed_threads_come_back():
    x = torch.ones(1 << 20)
    x.sum()
    dismiss_threads()
    assert (x.sum().item(), torch.get_num_threads()) == (1 << 20, 2)


def test_cuts_leave_the_thread_count_and_cause_no_recompile(mlp):
    fast = torch.compile(mlp, backend="fxsplit", options={"exclude_ops": "aten.gelu"})
    x = torch.randn(4, 64)
    fast(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fast(x), mlp(x), rtol=1e-4, atol=1e-4)
    assert torch.get_num_threads() == 2
