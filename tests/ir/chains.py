"""Random chains of layers, at the sizes and with the broadcasts that decide what an engine fuses.

A size is a number, or "B" or "L" for one that changes from call to call.
"""

import random

import torch
from torch.nn import functional

ACTIVATIONS = (
    *("x.relu()", "F.gelu(x)", "F.silu(x)", "x.tanh()", "F.relu6(x)", "F.hardswish(x)", "x.abs()"),
    *("F.leaky_relu(x)", "F.hardsigmoid(x)", "F.mish(x)", "F.gelu(x, approximate='tanh')", "-x"),
    *("F.elu(x)", "F.softplus(x)", "x * -0.7 + 0.1", "x.tanh() ** 2", "x * (1.7 * x).sigmoid()"),
    *("x.clamp(-1, 2)", "(x.abs() + 1).log()", "(x * x + 1).rsqrt()", "x.tanh().exp()"),
)
ARITHMETIC = (
    *("x + {a}", "x * {a}", "{a} - x", "x - {a}", "x / ({a}.abs() + 1)", "x * {a}.sigmoid()"),
    *("x * {a} + {b}", "torch.maximum(x, {a})", "torch.minimum({a}, x)"),
    *("x.masked_fill({b} > 0, 0.0)", "torch.where({b} > 0, x, x * 0.5)"),
    *("torch.where(x > 0, x, x * {b})", "x * ({b} > 0)"),
)
ALONG_AN_AXIS = (
    *("x.softmax({}) * 4", "x.log_softmax({})", "x + x.mean({}, keepdim=True)", "x.flip({})"),
    *("x * (x.pow(2).mean({}, keepdim=True) + 0.1).rsqrt()", "x - x.amax({}, keepdim=True)"),
    *("x.roll(3, {})", "x.tanh().cumsum({}) / 8", "F.normalize(x, dim={}, eps=0.1) * 4"),
)
#: Engines look for these, or for something that differs from them in one detail.
IDIOMS = (
    "x * (x + {three}).clamp(0, 6) / {six}",
    "(x + {three}).relu().clamp(max={six}) * (1 / 6)",
    "x * 0.5 * (1 + (x / {root}).erf())",
    "x * 0.5 * (1 + (0.7978845608 * (x + {cubic} * x.tanh() ** 3)).tanh())",
    "x / (1 + (-x.tanh() * {weight}).exp())",
    "x.relu() - {weight} * (-x).relu()",
    "x.clamp(min={three}).clamp(max=1) + x",
    "x.tanh().exp() / x.tanh().exp().sum({axis}, keepdim=True) * 9",
    "(x - x.mean({axis}, keepdim=True)) / (x.var({other}, keepdim=True) + 0.1).sqrt()",
    "x / (x.pow(2).sum({axis}, keepdim=True) + 0.1).sqrt() * {weight}",
    "x * (x.pow(2).mean({axis}, keepdim=True) + 0.1).rsqrt() * {weight}",
    "x + x.mean({axis}, keepdim=True).amax({other}, keepdim=True)",
    "x + x.transpose({axis}, {other}).mean({axis}).unsqueeze({axis}).transpose({axis}, {other})",
    "x + x.tanh().sum({axis}, keepdim=True) / 7 * {weight}",
    "(x + {weight}) * {operand} * {weight} - 1",
    "torch.stack([x, x * {operand}], {axis}).amax({axis})",
    "x.repeat_interleave(2, {axis}).narrow({axis}, 1, x.shape[{axis}])",
    "F.pad(x, (1, 2, 2, 1), value=0.5)[..., 1:-2, 2:-1]",
    "F.avg_pool2d(F.pad(x, (2, 0, 1, 1)), 3, 1)",
    "F.avg_pool2d(F.pad(x, (1, 0, 1, 0)), 4, 1, 1, count_include_pad=False)",
    "F.max_pool2d(F.pad(x, (1, 1, 0, 2)), 3, 1)",
    "F.avg_pool2d(x.repeat_interleave(2, -1).repeat_interleave(2, -2), 3, 2, 1)",
    "torch.stack([-x.roll(1, -1), x], -1).flatten(-2)[..., ::2] * {operand}",
)
POOLINGS = (
    *("F.max_pool{}d(x, 3, 1, 1)", "F.max_pool{}d(x, 3, 1, 1)", "F.avg_pool{}d(x, 3, 1, 1)"),
    "x * F.adaptive_avg_pool{}d(x, 1).sigmoid()",
)


def is_fixed(*sizes):
    return all(isinstance(size, int) for size in sizes)


class Chain:
    """`function(weights, *arguments)` is to be called with each of `calls`."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._pick = pick = lambda *choices: self._random.choice(choices)
        torch.manual_seed(seed)
        self.weights = torch.nn.Module()
        channels = pick(3, 8, 16, 24, 32, 64, 128)
        self._shape, heavy = pick(
            (["B", pick(1, 2, 3), "L", pick(24, 48, 64, 72, 128, 192)], self._attention),
            (["B", channels, pick(7, 14, 28), pick("L", 28, 9)], self._convolution),
            (["B", channels, pick("L", 64)], self._convolution),
            (["B", "L", pick(48, 64, 256, 512, 640)], self._linear),
            (["B", channels, pick("L", 7), channels], self._linear),
        )
        self._arguments, self._earlier, lines = [self._shape], [], []
        steps = {self._arithmetic: 7, heavy: 6, self._activation: 4, self._norm: 2, self._move: 2}
        steps = {self._linear: 1, self._idiom: 4} | steps
        for index in range(self._random.randint(3, 8)):
            self._earlier.append((f"t{index}", self._shape))
            [step] = self._random.choices(list(steps), steps.values())
            lines += [f"t{index} = x", f"x = {step()}"]
        result = pick("x,", "x,", "x,", f"x, {pick(*self._earlier[1:])[0]}")
        self.source = "\n    ".join(["def chain(s, x, *e):", *lines, f"return {result}\n"])
        names = {"torch": torch, "F": functional, "__name__": __name__}
        exec(self.source, names)
        self.function = names["chain"]
        sizes = [{"B": pick(1, 2), "L": pick(2, 21, 64, 70, 128)}]
        if self._random.random() < 0.4:
            sizes += [{"B": 3, "L": pick(33, 96)}, {"B": 2, "L": pick(5, 128)}]
        channels_last = pick(False, False, True)
        self.calls = [self._tensors(named, channels_last) for named in sizes]

    def _tensors(self, named, channels_last):
        x, *others = (torch.randn([named.get(n, n) for n in shape]) for shape in self._arguments)
        return [x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x, *others]

    def _weight(self, *shape, scale=1.0):
        name = f"w{len(list(self.weights.parameters()))}"
        self.weights.register_parameter(name, torch.nn.Parameter(torch.randn(shape) * scale))
        return f"s.{name}"

    def _operand(self, shape):
        """A weight or an argument that broadcasts to `shape`."""
        axes = range(len(shape))
        kept = self._pick([self._pick(*axes)], [i for i in axes if self._pick(True, False)])
        own = [size if axis in kept else 1 for axis, size in enumerate(shape)]
        while own and own[0] == 1 and self._pick(True, False):
            own = own[1:]
        if is_fixed(*own) and self._pick(True, True, False):
            return self._weight(*own)
        self._arguments.append(own)
        return f"e[{len(self._arguments) - 2}]"

    def _alike(self):
        return self._pick(*(name for name, shape in self._earlier if shape == self._shape))

    def _arithmetic(self):
        a, b = self._operand(self._shape), self._operand(self._shape)
        other = self._alike()
        a = a if other == self._earlier[-1][0] else self._pick(a, other)
        return self._pick(*ARITHMETIC).format(a=a, b=b)

    def _activation(self):
        return self._pick(*ACTIVATIONS)

    def _idiom(self):
        pick, axes = self._pick, range(1 - len(self._shape), 0)
        fixed = [size if is_fixed(size) else 1 for size in self._shape]
        return pick(*IDIOMS).format(
            three=pick(3, 3, 3.01, 2),
            six=pick(6, 6, 6.05, 5),
            root=pick(2**0.5, 1.42, 1),
            cubic=pick(0.044715, 0.05),
            axis=pick(*axes),
            other=pick(*axes),
            weight=self._operand(fixed),
            operand=self._operand(self._shape),
        )

    def _move(self):
        shape, axes = list(self._shape), range(1, len(self._shape))
        a, b = self._random.sample(axes, 2)
        kind = self._pick("transpose", "transpose", "join", "slice", "flatten", "shuffle", "thirds")
        if kind == "join" and is_fixed(shape[a]) and shape[a] <= 256:
            line, shape[a] = f"torch.cat([x, {self._alike()}], {a})", shape[a] * 2
        elif kind == "slice" and is_fixed(shape[a]) and shape[a] > 3:
            line, shape[a] = f"x.narrow({a}, 1, {shape[a] // 2})", shape[a] // 2
        elif kind == "shuffle" and is_fixed(shape[a]):
            line = f"x[{':, ' * a}{self._random.sample(range(shape[a]), shape[a])}]"
        elif kind == "thirds" and is_fixed(shape[a]) and shape[a] % 3 == 0:
            line = f"torch.cat([x.chunk(3, {a})[i] for i in (1, 2, 0)], {a})"
        elif kind == "flatten":
            line = f"x.flatten({a - 1}, {a}).tanh().reshape(x.shape)"
        else:
            line, shape[a], shape[b] = f"x.transpose({a}, {b})", shape[b], shape[a]
        self._shape = shape
        return line

    def _norm(self):
        width, channels = self._shape[-1], self._shape[1]
        lines = [self._pick(*ALONG_AN_AXIS).format(self._pick(-1, -1, 1, -2))] * 3
        if is_fixed(width):
            scale, shift, half = self._weight(width), self._weight(width), width // 2
            cos, sin = self._operand(self._shape), self._operand(self._shape)
            lines += [
                f"F.layer_norm(x, [{width}], {scale}, {shift}, 0.1)",
                f"F.rms_norm(x, [{width}], {scale}, 0.1)",
                f"x * {cos} + torch.cat([-x[..., {half}:], x[..., :{half}]], -1) * {sin}",
            ]
        if is_fixed(channels):
            a, b, c, d = (self._weight(channels) for _ in range(4))
            lines += [
                f"F.group_norm(x, {self._pick(1, channels)}, {a}, {b}, 0.1)",
                f"F.batch_norm(x, {a}, {b}.abs() + 1, {c}, {d})",
                f"F.prelu(x, {a})",
            ]
        return self._pick(*lines)

    def _linear(self):
        *rows, depth = self._shape
        if not is_fixed(depth):
            return self._attention()
        width = self._pick(depth, depth, 48, 128, *((512, 576) if len(rows) == 2 else ()))
        self._shape = [*rows, width]

        def layer():
            weight = self._weight(width, depth, scale=depth**-0.5)
            return f"F.linear(x, {weight}, {self._pick(self._weight(width), None)})"

        return layer() if self._pick(True, True, False) else f"F.silu({layer()}) * {layer()}"

    def _convolution(self):
        batch, channels, *image = self._shape
        if not is_fixed(channels):
            return self._move()
        filters, size = self._pick(channels, channels, 16, 24, 64, 128), self._pick(1, 3, 3, 5)
        groups = self._pick(1, 1, channels) if filters == channels else 1
        dilation, rank = self._pick(1, 1, 1, 2), len(image)
        kind, x, padding = self._pick("", "", "", "_transpose"), "x", size // 2 * dilation
        if not kind and self._pick(False, False, True):
            x, padding = f"F.pad(x, {[2 * padding, 0] * rank}, value={self._pick(0, 0, 1)})", 0
        outer, inner = (channels, filters) if kind else (filters, channels)
        scale = (channels // groups * size**rank) ** -0.5
        weight = self._weight(outer, inner // groups, *[size] * rank, scale=scale)
        bias = self._pick(self._weight(filters), None)
        self._shape = [batch, filters, *image]
        settings = f"padding={padding}, dilation={dilation}, groups={groups}"
        line = f"F.conv{kind}{rank}d({x}, {weight}, {bias}, {settings})"
        if not kind and is_fixed(*image) and min(image) > 4 and self._pick(False, False, True):
            line, self._shape[2:] = f"{line[:-1]}, stride=2)", [(n + 1) // 2 for n in image]
        if self._pick(False, False, True):
            line += f"\n    x = {self._pick(*POOLINGS).format(rank)}"
        return line

    def _attention(self):
        k, v = self._alike(), self._alike()
        mask = self._operand([*self._shape[:-1], self._shape[-2]])
        scores = f"(x @ {k}.mT / 999)"
        lines = [
            f"({scores} + {mask}).softmax(-1) @ {v}",
            f"({scores}.softmax(-1) * {mask}) @ {v}",
            f"{scores}.masked_fill({mask} > 1, -30).softmax(-1) @ {v}",
            f"{scores}.tanh() @ {v}",
        ]
        if len(self._shape) == 4:
            given = f"x.contiguous(), {k}.contiguous(), {v}.contiguous()"
            whole = f"{mask}.expand(*x.shape[:-1], x.shape[-2])"
            for masking in ("None", "is_causal=True", whole, f"{whole} < 1"):
                lines.append(f"F.scaled_dot_product_attention({given}, {masking}, scale=0.001)")
        return self._pick(*lines)
