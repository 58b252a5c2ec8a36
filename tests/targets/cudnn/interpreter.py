"""cuDNN's meaning of a graph, computed on the CPU from the plain data alone.

As cuDNN does, it sees only where each tensor's memory starts, and reads that by the data's own
dimensions and strides. It also holds each graph to the rules of cuDNN's runtime fusion engines.
"""

import torch
import torch.nn.functional as F

from fxsplit_backend import Target
from fxsplit_backend.targets.cudnn.fuse import fuse
from fxsplit_backend.targets.cudnn.graph import Dtypes, dense, same_memory
from fxsplit_backend.targets.cudnn.match import refusals


def _conv_fprop(image, weight, padding, stride, dilation):
    convolve = F.conv2d if image.dim() == 4 else F.conv3d
    groups = image.shape[1] // weight.shape[1]
    return convolve(image, weight, None, stride, padding, dilation, groups)


def _rmsnorm(input, scale, epsilon):
    return input / (input.square().mean((1, 2, 3), keepdim=True) + epsilon).sqrt() * scale


def _layernorm(input, scale, bias, epsilon):
    return _rmsnorm(input - input.mean((1, 2, 3), keepdim=True), scale, epsilon) + bias


def _sdpa(q, k, v, attn_scale, use_causal_mask, bias=0):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * attn_scale + bias
    if use_causal_mask:
        later = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
        scores = scores.masked_fill(later, -torch.inf)
    return scores.softmax(-1) @ v


_OPERATIONS = {
    "conv_fprop": _conv_fprop,
    "matmul": lambda A, B: torch.bmm(A, B),
    "layernorm": _layernorm,
    "rmsnorm": _rmsnorm,
    "sdpa": _sdpa,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "relu": lambda input, upper_clip=None: input.clamp(0, upper_clip),
    "leaky_relu": lambda input, negative_slope: input.where(input > 0, input * negative_slope),
    "sigmoid": lambda input: input.sigmoid(),
    "tanh": lambda input: input.tanh(),
    "swish": lambda input, swish_beta: input * (input * swish_beta).sigmoid(),
    "gelu": lambda input: F.gelu(input),
    "gelu_approx_tanh": lambda input: F.gelu(input, approximate="tanh"),
}


def _check_rules(graph):
    tensors = [*graph.inputs, *graph.numbers, *(op.output for op in graph.operations)]
    assert len({tensor.uid for tensor in tensors}) == len(tensors)
    assert len({len(tensor.dim) for tensor in tensors}) == 1, "all tensors have one rank"
    assert all(min(tensor.dim + tensor.stride) > 0 for tensor in tensors)
    head = graph.operations[0].kind
    if head == "conv_fprop":
        for tensor in tensors:
            channels_last = dense(tensor.dim, (0, *range(2, len(tensor.dim)), 1))
            assert same_memory(tensor.dim, tensor.stride, channels_last)
    if head == "sdpa":
        assert all(tensor.stride[3] == 1 for tensor in tensors)
    for before, operation in zip(graph.operations, graph.operations[1:], strict=False):
        assert operation.inputs[0][1] == before.output, "the head's result is the first operand"


def interpret(graph, memory):
    _check_rules(graph)
    views = {}
    for tensor, given in zip((*graph.inputs, graph.output), memory, strict=True):
        assert given.dtype == tensor.dtype
        assert given.storage_offset() * given.element_size() % 16 == 0
        views[tensor.uid] = given.as_strided(tensor.dim, tensor.stride)
    values = views | {n.uid: torch.full(n.dim, n.value, dtype=n.dtype) for n in graph.numbers}
    for operation in graph.operations:
        inputs = {name: values[t.uid].to(graph.dtypes.compute) for name, t in operation.inputs}
        result = _OPERATIONS[operation.kind](**inputs, **dict(operation.attributes))
        assert result.shape == operation.output.dim
        values[operation.output.uid] = result.to(operation.output.dtype)
    views[graph.output.uid].copy_(values[graph.output.uid])


class Interpreted(Target):
    """The cudnn target's matching, translation and binding, with the interpreter as its engine."""

    name = "interpreted-cudnn"

    def __init__(self, dtypes=None, max_shapes=64, declines=lambda pattern: None):
        self.dtypes, self.max_shapes, self.declines = dtypes or Dtypes(), max_shapes, declines
        self.built, self.ran, self.bound = [], [], []

    def refusal(self, node):
        return refusals(node.graph, self.dtypes.io, self.declines).get(node.name)

    def lower(self, region):
        return fuse(region.module, self.dtypes, self.build, self.max_shapes).forward

    def build(self, graph, device):
        self.built.append(graph)

        def execute(memory):
            self.ran.append("+".join(operation.kind for operation in graph.operations))
            self.bound.append(memory)
            interpret(graph, memory)

        return execute
