"""What the check decides for a GPU, as far as a CPU can show it."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.verify import side_by_side
from fxsplit_backend.verify.compare import difference
from fxsplit_backend.verify.rounding import float32_in
from fxsplit_backend.verify.uninitialised import is_scratch
from tests.targets.cudnn.cases import ASSERTING


class WithoutFloat64(TorchDispatchMode):
    """As on Apple's GPUs."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in tree_leaves(results)]
        return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_step_of_a_check_needs_float64(dtype):
    def program(x):
        return ((x.exp() * 3).floor().tanh(),)

    x = torch.randn(64, dtype=dtype)
    module = make_fx(program)(x)
    with WithoutFloat64():
        assert difference(module, [x], program(x)) is None
        assert "differs" in difference(module, [x], [x])


@pytest.mark.parametrize("kind", ["mps", "xpu", "cuda"])
def test_the_generator_of_any_kind_of_device_is_restored(kind, monkeypatch):
    device, module = torch.device(kind, 0), getattr(torch, kind)
    states = {device: "before"}
    monkeypatch.setattr(module, "get_rng_state", states.get)
    monkeypatch.setattr(module, "set_rng_state", lambda state, at: states.update({at: state}))
    with RandomState([device]):
        states[device] = "after"
    assert states == {device: "before"}


def test_the_tolerance_follows_torchs_settings_for_tf32(request):
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    conv, product = "aten.convolution.default", "aten.addmm.default"
    assert float32_in(conv, gpu) is torch.float16
    assert {float32_in(conv, cpu), float32_in(product, gpu)} == {torch.float32}
    for settings, precision in (
        (torch.backends.cudnn.conv, "ieee"),
        (torch.backends.cuda.matmul, "tf32"),
    ):
        request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
        settings.fp32_precision = precision
    assert float32_in(product, gpu) is torch.float16
    assert {float32_in(conv, gpu), float32_in("aten.tanh.default", gpu)} == {torch.float32}


def test_of_a_gpus_attention_the_seed_is_not_compared():
    def program(q):
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True)

    module = make_fx(program)(torch.empty(1, 2, 8, 8, device="meta"))
    results = module.graph.output_node().args[0]
    assert list(map(is_scratch, results)) == [False, False, True, True]


class Gpu(TorchDispatchMode):
    """Every tensor counts as a GPU's, but for those that `cpu()` has made."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.on_cpu, self.raised = [], []
        monkeypatch.setattr(side_by_side, "_is_on_a_gpu", lambda tensor: True)
        monkeypatch.setattr(torch.Tensor, "cpu", self._cpu)

    def _cpu(self, tensor):
        self.on_cpu.append(tensor.clone())
        return self.on_cpu[-1]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            return op(*args, **(kwargs or {}))
        except (RuntimeError, IndexError):
            self.raised.append("cpu" if any(args[0] is t for t in self.on_cpu) else "gpu")
            raise


@pytest.mark.parametrize("name", ASSERTING)
def test_a_probe_that_would_assert_on_a_gpu_raises_on_the_cpu_first(name, monkeypatch):
    x = torch.randn(4096)
    module = make_fx(lambda x: (ASSERTING[name](x),))(x)
    with Gpu(monkeypatch) as gpu:
        assert "differs" in difference(module, [x], [ASSERTING[name](x) + 100])
    assert set(gpu.raised) == {"cpu"}
