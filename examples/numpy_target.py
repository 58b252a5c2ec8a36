"""A whole fxsplit target, with NumPy as its engine. docs/targets-guide.md walks through it."""

import operator

import numpy as np
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.target import Abilities

aten = torch.ops.aten
FLOAT = torch.float32


def softmax(x, dim, _half_to_float):
    powers = np.exp(x - x.max(dim, keepdims=True))
    return powers / powers.sum(dim, keepdims=True)


def layer_norm(x, shape, weight, bias, eps):
    axes = tuple(range(-len(shape), 0))
    mean, rstd = x.mean(axes, keepdims=True), 1 / np.sqrt(x.var(axes, keepdims=True) + eps)
    y = (x - mean) * rstd * (1 if weight is None else weight)
    return y + (0 if bias is None else bias), mean, rstd


def embedding(weight, ids, *_options):
    if ids.size and (ids.min() < 0 or ids.max() >= len(weight)):
        raise fxsplit.Declined("an id is out of range")  # The host then raises PyTorch's error.
    return weight[ids]


KERNELS = {
    operator.getitem: operator.getitem,  # It unpacks a tuple, such as layer_norm's.
    aten.native_layer_norm.default: layer_norm,
    aten.add.Tensor: lambda a, b, alpha=1: a + alpha * b,
    aten.sub.Tensor: lambda a, b, alpha=1: a - alpha * b,
    aten.mul.Tensor: np.multiply,
    aten.div.Tensor: np.divide,
    aten.exp.default: np.exp,
    aten.sin.default: np.sin,
    aten.tanh.default: np.tanh,
    aten.relu.default: lambda x: np.maximum(x, 0),
    aten.mm.default: np.matmul,
    aten.bmm.default: np.matmul,
    aten.t.default: np.transpose,
    aten.view.default: np.reshape,
    aten._softmax.default: softmax,
    aten.embedding.default: embedding,
    aten.addmm.default: lambda c, a, b, beta=1, alpha=1: alpha * (a @ b) + (beta and beta * c),
}


class NumPy(fxsplit.Target):
    name = "numpy"
    abilities = Abilities(computes_on_host_device=True)

    def refusal(self, node):
        if node.target not in KERNELS:
            return "there is no NumPy kernel for it"
        operands = node.all_input_nodes[: 1 if node.target is aten.embedding.default else None]
        for value in (n.meta["val"] for n in (node, *operands)):
            if isinstance(value, torch.Tensor) and not (value.is_cpu and value.dtype is FLOAT):
                return "only float32 on the CPU is supported"
        if node.target is aten._softmax.default and node.meta["val"].dim() == 0:
            return "softmax needs a dimension"
        return None

    def lower(self, region):
        nodes = list(region.module.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        steps = [node for node in nodes if node.op == "call_function"]
        weights = {n: getattr(region.module, n.target).numpy() for n in nodes if n.op == "get_attr"}
        results = nodes[-1].args[0]

        @np.errstate(all="ignore")  # PyTorch overflows and divides by zero without a word.
        def run(*args):
            values = weights | dict(zip(inputs, map(to_numpy, args), strict=True))
            for node in steps:
                operands, options = torch.fx.map_arg((node.args, node.kwargs), values.get)
                values[node] = KERNELS[node.target](*operands, **options)
            return tuple(torch.from_numpy(np.array(values[node])) for node in results)

        return run


def to_numpy(value):
    """Through DLPack, since `.numpy()` would leave the caller's tensor unable to resize."""
    return np.from_dlpack(value.detach().resolve_neg()) if torch.is_tensor(value) else value


if __name__ == "__main__":
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    fast = torch.compile(model, backend="fxsplit", options={"targets": [NumPy()]})
    x = torch.randn(4, 8)
    with torch.no_grad(), fxsplit.record() as report:
        torch.testing.assert_close(fast(x), model(x))
    print(report)
